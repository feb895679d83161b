"""nccl-teardown run, in real processes. Ranks use the real NCCL on the simulated device."""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from support import rank
from support.launcher import run, torchrun

COMMAND = Path(sys.executable).with_name("nccl-teardown")
PROBE = """
import atexit, pickle, sys, threading, time
class Mine: pass
def later():
    time.sleep(0.2)
    print("thread", sys.argv, len(pickle.dumps(Mine())))
threading.Thread(target=later).start()
atexit.register(lambda: print("atexit", sys.modules["__main__"].Mine is Mine))
print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name)
print("torch" in sys.modules, sorted(globals()))
def fail():
    exec(sys.argv[1])
fail()
"""


@pytest.mark.parametrize("program", [["app/probe.py"], ["-m", "app.probe"], ["app"]], ids=str)
@pytest.mark.parametrize(
    "ending", ["pass", "1/0", "sys.exit(5)", "sys.exit('why')", "raise KeyboardInterrupt"]
)
def test_it_behaves_like_python(tmp_path, program, ending):
    (tmp_path / "app").mkdir()
    for name in ("probe.py", "__main__.py"):
        (tmp_path / "app" / name).write_text(PROBE)
    arguments = [*program, ending, "--peer-timeout", "--", "-h"]
    python = run(sys.executable, *arguments, cwd=tmp_path)
    ours = run(COMMAND, "run", "--peer-timeout", "5", *arguments, cwd=tmp_path)
    assert (ours.returncode, ours.stdout, ours.stderr) == (
        python.returncode,
        python.stdout,
        python.stderr,
    )


def test_a_syntax_error_and_a_missing_module_read_as_in_python(tmp_path):
    (tmp_path / "bad.py").write_text("def f(:\n")
    for arguments in (["bad.py"], ["-m", "absent"]):
        python = run(sys.executable, *arguments, cwd=tmp_path)
        ours = run(sys.executable, "-m", "nccl_teardown", "run", *arguments, cwd=tmp_path)
        assert (ours.returncode, ours.stderr) == (1, python.stderr)


@pytest.mark.parametrize(
    ("arguments", "variables", "text"),
    [
        ([], {}, "name a script"),
        (["absent.py"], {}, "absent.py"),
        (["--peer-timeout=soon", "ok.py"], {}, "--peer-timeout must be a number"),
        (["--stuck-exit-code=256", "ok.py"], {}, "--stuck-exit-code"),
        (["--report-dir=ok.py/x", "ok.py"], {}, "--report-dir"),
        (["--fast", "ok.py"], {}, "--fast"),
        (["ok.py"], {"NCCL_TEARDOWN_ON_PEER_FAILURE": "ignore"}, "NCCL_TEARDOWN_ON_PEER_FAILURE"),
        (["ok.py"], {"NCCL_TEARDOWN_PEER_TIMEOUT": "nan"}, "NCCL_TEARDOWN_PEER_TIMEOUT"),
    ],
)
def test_a_bad_option_is_named_and_the_script_does_not_start(tmp_path, arguments, variables, text):
    (tmp_path / "ok.py").write_text("print('ran')")
    result = run(COMMAND, "run", *arguments, env=variables, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "") and text in result.stderr


def test_each_rank_writes_its_report(ranks):
    def main():
        rank.init("nccl")
        if rank.index == 0:
            rank.block()
        raise RuntimeError("boom")

    job = ranks(main, runner=[], env={"NCCL_TEARDOWN_REPORT_DIR": "reports"}).wait()
    peer, failed = (json.loads((job.folder / f"reports/rank-{n}.json").read_text()) for n in (0, 1))
    assert (failed["schema_version"], failed["error"]) == (1, "RuntimeError: boom")
    assert rank.outcomes(nt.Report.from_dict(failed)) == [("aborted", "error")]
    assert rank.outcomes(nt.Report.from_dict(peer)) == [("abandoned", "process_exit")]
    assert "rank 1 failed" in peer["error"] and peer["simulated"]


def test_the_groups_outlive_the_scripts_threads_and_atexit_handlers(ranks):
    def main():
        import atexit

        def use(name):
            time.sleep(0.3)
            dist.all_reduce(tensor := torch.ones(1))
            rank.note(**{name: tensor.item()})

        rank.init("gloo")
        threading.Thread(target=use, args=["thread"]).start()
        atexit.register(use, "atexit")

    for process in ranks(main, runner=[]).succeed():
        assert process.notes == {"thread": 2, "atexit": 2} and process.err == ""


def test_an_exception_from_a_signal_handler_during_the_hooks_fails_the_job(ranks):
    def main():
        def fail(*_):
            raise RuntimeError("out of time")

        def hook():
            os.kill(os.getpid(), signal.SIGALRM)
            time.sleep(1)

        rank.init("gloo")
        if rank.index == 1:
            signal.signal(signal.SIGALRM, fail)
            nt.before_teardown(hook)

    job = ranks(main, runner=[]).wait()
    assert job.codes == [1, 1] and "rank 1 failed: RuntimeError: out of time" in job[0].err, job


def test_a_child_shows_an_exception_from_a_signal_handler_during_its_hooks(raw_ranks):
    def main():
        import multiprocessing

        def work():
            signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
            nt.before_teardown(lambda: (os.kill(os.getpid(), signal.SIGALRM), time.sleep(1)))

        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join(30)
        assert child.exitcode == 1

    assert "ZeroDivisionError" in raw_ranks(main, size=1, runner=[]).succeed()[0].err


def test_the_exit_timer_ends_a_failed_process_that_will_not_exit(raw_ranks):
    def main():
        threading.Thread(target=rank.idle).start()
        sys.exit(4)

    job = raw_ranks(main, size=1, runner=["--exit-timeout=1"]).wait()
    assert job.codes == [4] and "stuck on its way out" in job[0].err and "in idle" in job[0].err


@pytest.mark.parametrize(("flags", "code"), [([], 1), (["--stuck-exit-code=75"], 75)])
@pytest.mark.slow
def test_a_program_that_leaves_the_device_stuck(ranks, flags, code):
    def main():
        import ctypes

        from nccl_teardown._bench import stall

        rank.init("nccl")
        if rank.index == 1:
            rank.idle()
        stall.stall(ctypes.c_void_p(torch.cuda.Stream().cuda_stream), None)

    job = ranks(main, runner=["--teardown-timeout=2", "--peer-timeout=0", *flags]).wait(ranks=[0])
    assert job[0].code == code and "abandoned '0'" in job[0].err, job


def test_forked_data_loader_workers_tear_down_nothing(ranks):
    def main():
        import atexit
        import os

        rank.init("nccl")
        nt.before_teardown(lambda: print("hook"), when="always")
        loader = torch.utils.data.DataLoader(
            range(8), num_workers=1, multiprocessing_context="fork"
        )
        assert sum(batch.item() for batch in loader) == 28
        if (child := os.fork()) == 0:
            dist.destroy_process_group()
            atexit._run_exitfuncs()  # A full exit would run NCCL's, which cannot fork.
            os._exit(3)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
        dist.all_reduce(rank.tensor())

    for process in ranks(main, runner=["--report-dir=."]).succeed():
        assert process.out == "hook\n"
        assert json.loads((process.folder / f"rank-{process.index}.json").read_text())["clean"]


@pytest.mark.slow
def test_torchrun_restarts_a_failed_job(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, time\nfrom support import rank\n"
        "attempt = os.environ['TORCHELASTIC_RESTART_COUNT']\n"
        "os.makedirs(attempt, exist_ok=True), os.chdir(attempt)\n"
        "time.sleep(2 * (attempt == '1' and rank.index == 0))\n"
        "rank.init('nccl')\n"
        "if attempt == '0':\n"
        "    rank.block() if rank.index == 0 else 1 / 0\n"
    )
    ours = ["-m", "nccl_teardown", "run", "--report-dir=reports", "train.py"]
    result = torchrun("--max-restarts=1", *ours, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "rank 1 failed: ZeroDivisionError" in result.stderr
    assert [json.loads(p.read_text())["clean"] for p in tmp_path.glob("reports/rank-*")] == [
        True
    ] * 2


SPAWN = """
import os, sys, torch.multiprocessing as mp
from torch.distributed import destroy_process_group
from nccl_teardown._cli.launch import free_port
from support import rank

def worker(index, port, fail):
    rank.index, rank.size = index, 2
    _, other = rank.init("nccl", 1, init_method=f"tcp://127.0.0.1:{port}", rank=index, world_size=2)
    try:
        if fail and index == 1:
            rank.stall(other)
            raise RuntimeError("boom")
        if fail:
            rank.block()
    finally:
        destroy_process_group()

if __name__ == "__main__":
    mp.start_processes(worker, (free_port(), sys.argv[2] == "fail"), 2, start_method=sys.argv[1])
"""


@pytest.mark.parametrize(
    ("method", "ending"), [("spawn", "pass"), ("spawn", "fail"), ("fork", "fail")]
)
@pytest.mark.slow
def test_ranks_that_the_script_spawns_are_guarded(tmp_path, method, ending):
    (tmp_path / "train.py").write_text(SPAWN)
    result = run(
        COMMAND, "run", "--report-dir=.", "train.py", method, ending, simulated=True, cwd=tmp_path
    )
    assert result.returncode == (ending == "fail"), result.stderr
    reports = [json.loads((tmp_path / f"rank-{n}.json").read_text()) for n in (0, 1)]
    assert [report["clean"] for report in reports] == [ending == "pass"] * 2
    assert ("RuntimeError: boom" in result.stderr) == (ending == "fail")


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("pass", 1),
        ("dist.destroy_process_group(); rank.note(went_on=True)", 1),
        ("dist.destroy_process_group(group); rank.note(went_on=True)", 1),
        ("nt.destroy_process_group(timeout=3)", 1),
        ("nt.destroy_process_group(mode='abort')", 0),
        ("nt.destroy_process_group(group, timeout=3)", 0),
    ],
)
@pytest.mark.slow
def test_stuck_work_fails_the_job_unless_the_program_asked_for_its_abort(ranks, ending, code):
    def main(ending):
        _, group = rank.init("nccl", 1)
        if rank.index == 0:
            rank.stall(group)
        exec(ending, globals(), {"group": group})

    job = ranks(main, runner=["--teardown-timeout=4"], ending=ending).wait()
    assert job[0].code == code and not job[0].notes, job
    assert ("never finished" in job[0].err) == bool(code), job
