"""Runs a function, or a script, as the ranks of a job on loopback."""

import contextlib
import inspect
import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

from nccl_teardown._cli import launch, simulate

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent
# A rank's function may use these names, and its own parameters, but nothing else of its module.
PREAMBLE = """import os, signal, sys, threading, time
import nccl_teardown as nt
from support import rank
"""
TORCH_PREAMBLE = "import torch\nimport torch.distributed as dist\n"
# With these variables, `Rank.frees` has NCCL's own record of what was freed.
NCCL_LOG = {
    "NCCL_DEBUG": "INFO",
    "NCCL_DEBUG_SUBSYS": "INIT,DESTROY",
    "NCCL_DEBUG_FILE": "{rank}.nccl",
}
# torch 2.7 has its flight recorder off by default, and only a guard or install() turns it on.
RECORDER = {"TORCH_NCCL_TRACE_BUFFER_SIZE": "2000"}
# Into the rank's folder, where torch would write to the home directory.
DUMPS = {"TORCH_FR_DUMP_TEMP_FILE": "trace_"}
SEPARATE_HOSTS = {simulate.RANKS_PER_HOST: "1"}
# For programs that use no guard, runner or install(). Between hosts, a rank's abort or death is a
# network error for its peer, over which torch's own watchdog would end that process.
QUIET_WATCHDOG = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0"}


def child_environment(*, simulated=True, nccl=None):
    variables = simulate.environment(nccl) if simulated else dict(os.environ)
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    variables.setdefault("SLURM_CONF", os.devnull)  # Without one, Slurm's commands ask DNS.
    return variables | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"} | DUMPS


def run(*command, simulated=False, limit=120, env=None, cwd=None):
    """Runs a command, and kills it and whatever it started at the limit."""
    variables = child_environment(simulated=simulated) | (env or {})
    with subprocess.Popen(
        list(map(str, command)),
        env=variables,
        cwd=cwd,
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        try:
            out, err = process.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            process.terminate()  # torchrun passes this on to its workers.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(35)
            raise
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def torchrun(*arguments, **options):
    port = f"--master-port={launch.free_port()}"
    torch_run = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", port]
    return run(*torch_run, "--nproc-per-node=2", *arguments, simulated=True, **options)


def root_cause(log):
    """The rank, exit code and text that an agent's summary gives."""
    found = re.search(r"(?s)Root Cause.*?rank +: (\d+).*?code +: (-?\d+).*?traceback : (.*)", log)
    assert found, log
    return int(found[1]), int(found[2]), found[3]


@dataclass
class Rank:
    folder: Path
    index: int | str
    pid: int
    code: int | None = None
    ended_at: float | None = None

    def _read(self, kind):
        path = self.folder / f"{self.index}.{kind}"
        return path.read_text(errors="replace") if path.exists() else ""

    @property
    def out(self):
        return self._read("out")

    @property
    def err(self):
        return self._read("err")

    @property
    def messages(self):
        """The lines that the library logged."""
        return re.findall(r"nccl-teardown(?: \[rank \d+\])?: .*", self.err)

    @property
    def notes(self):
        """Everything that the rank gave to `rank.note`."""
        lines = self._read("notes").splitlines()
        return {key: value for line in lines for key, value in json.loads(line).items()}

    @property
    def frees(self):
        """Destroy or Abort for each communicator that NCCL freed. Fails on a double free."""
        log = self.folder / f"{self.pid}.nccl"  # Under torchrun.
        text = log.read_text(errors="replace") if log.exists() else self._read("nccl")
        found = re.findall(r"comm (0x\w+) .* - (Destroy|Abort) COMPLETE", text)
        assert len(dict(found)) == len(found), f"freed twice: {found}"
        return [how for _, how in found]

    def __repr__(self):
        output = self.out + self.err[-5000:]
        return f"\n--- rank {self.index}: code {self.code}, {self.notes}\n{output}"


class Zygote:
    def __init__(self, variables, *modules):
        self.with_torch = "torch" in modules
        self._process = subprocess.Popen(
            [sys.executable, TESTS / "support" / "zygote.py", *modules],
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        self._started = []
        self._ranks = {}

    def pump(self, seconds):
        while select.select([self._process.stdout], [], [], seconds)[0]:
            message = json.loads(self._process.stdout.readline())
            if "started" in message:
                folder, index = self._starting
                self._started.append(Rank(folder, index, message["started"]))
                self._ranks[message["started"]] = self._started[-1]
            else:
                rank = self._ranks.pop(message["ended"])
                rank.code, rank.ended_at = message["code"], time.time()
            seconds = 0

    def spawn(self, folder, index, **request):
        self._starting = (folder, index)
        files = {"stdout": str(folder / f"{index}.out"), "stderr": str(folder / f"{index}.err")}
        self._process.stdin.write(
            json.dumps(request | files | {"folder": str(folder)}).encode() + b"\n"
        )
        deadline = time.monotonic() + 180
        while not self._started:
            assert time.monotonic() < deadline, "the zygote does not answer"
            self.pump(0.1)
        return self._started.pop()

    def close(self):
        self._process.stdin.close()
        self._process.wait(30)
        self._process.stdout.close()


class Job(list):
    """The ranks, in order."""

    def __init__(self, zygote, folder):
        self._zygote, self.folder = zygote, folder

    def until(self, condition, limit):
        deadline = time.monotonic() + limit
        while not condition() and time.monotonic() < deadline:
            self._zygote.pump(0.02)
        return condition()

    def wait(self, limit=60, ranks=None):
        awaited = self if ranks is None else [self[index] for index in ranks]
        if not self.until(lambda: all(r.code is not None for r in awaited), limit):
            for rank in self:
                if rank.code is None:
                    os.kill(rank.pid, signal.SIGRTMAX)
            time.sleep(0.5)
            raise AssertionError(f"hung: {self}")
        return self

    def wait_for_note(self, key, index=0):
        self.until(lambda: key in self[index].notes or self[index].code is not None, 60)
        assert key in self[index].notes, self
        return self[index].notes[key]

    def succeed(self, limit=60):
        assert self.wait(limit).codes == [0] * len(self), self
        return self

    @property
    def codes(self):
        return [rank.code for rank in self]

    def leftovers(self):
        """The ranks whose process group still has a member."""
        found = []
        for rank in self:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(rank.pid, 0)
                found.append(rank.index)
        return found

    def kill(self):
        for rank in self:
            if rank.code is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(rank.pid, signal.SIGKILL)
        self.wait(30)


class TorchrunJob(Job):
    """The agents, in order."""

    def __init__(self, zygote, folder, nodes):
        super().__init__(zygote, folder)
        self.node_of = [node for node, size in enumerate(nodes) for _ in range(size)]

    @property
    def ranks(self):
        """As they are now."""
        ends = [self.folder / f"{index}.ended" for index in range(len(self.node_of))]
        known = [json.loads(end.read_text()) if end.exists() else [0] for end in ends]
        return [Rank(self.folder, index, *values) for index, values in enumerate(known)]

    def root_cause(self, node):
        return root_cause(self[node].err)

    def __repr__(self):
        return repr([*self, *self.ranks])


class Launcher:
    """`launcher(main, ...)` starts a job and returns at once. `params` go to `main`."""

    def __init__(self, zygote, folder):
        self._zygote, self._folder, self._jobs = zygote, folder, []

    def _write(self, main, around, params):
        """Returns a new folder, and the script that calls `main`."""
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        if not callable(main):
            return folder, main
        preamble = PREAMBLE + (TORCH_PREAMBLE if self._zygote.with_torch else "")
        source = textwrap.dedent(inspect.getsource(main))
        source = source[source.index(f"def {main.__name__}(") :]  # Without its decorators.
        call = around.format(f"{main.__name__}(**{params!r})")
        (folder / "main.py").write_text(f"{preamble}\n{source}\n{call}\n")
        return folder, folder / "main.py"

    def on_nodes(self, main, nodes, *, env=None, runner=None, around="{}", c10d=None, **params):
        """Under torchrun. `nodes` has each agent's number of ranks, and each is a host of its
        own. `c10d` is the node that hosts that rendezvous, if it is to replace the static one."""
        folder, script = self._write(main, around, params)
        shared, job = launch.rank_variables(1)[0], TorchrunJob(self._zygote, folder, nodes)
        self._jobs.append(job)
        program = [] if runner is None else ["-m", "nccl_teardown", "run", *runner]
        for node, size in enumerate(nodes):
            options = [f"--nproc-per-node={size}", f"--nnodes={len(nodes)}", f"--node-rank={node}"]
            options += ["--master-addr=127.0.0.1", f"--master-port={shared['MASTER_PORT']}"]
            if c10d is not None:  # It numbers the nodes in the order of their process ids.
                options[2:] = ["--rdzv-backend=c10d", f"--rdzv-conf=is_host={int(node == c10d)}"]
                options += [f"--rdzv-endpoint=127.0.0.1:{shared['MASTER_PORT']}"]
                options += ["--local-addr=127.0.0.1"]
            own = {key: value.format(rank="%p") for key, value in (env or {}).items()}
            request = {
                "script": str(TESTS / "support" / "agent.py"),
                "env": shared | {"NCCL_HOSTID": f"node-{node}", "TMPDIR": str(folder)} | own,
                "runner": None,
                "args": [*options, *program, str(script)],
            }
            job.append(self._zygote.spawn(folder, f"agent-{node}", **request))
        return job

    def __call__(self, main, *, size=2, env=None, runner=None, around="{}", args=(), **params):
        folder, script = self._write(main, around, params)
        job = Job(self._zygote, folder)
        self._jobs.append(job)
        for index, variables in enumerate(launch.rank_variables(size)):
            own = {key: value.format(rank=index) for key, value in (env or {}).items()}
            request = {
                "script": str(script),
                "env": variables | own,
                "runner": runner,
                "args": args,
            }
            job.append(self._zygote.spawn(folder, index, **request))
        return job

    def close(self):
        for job in self._jobs:
            job.kill()
