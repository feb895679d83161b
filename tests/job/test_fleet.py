"""NCCL_TEARDOWN, the order among the options, and a folder that many jobs share."""

import json
import os
import py_compile
import signal
import sys

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from nccl_teardown._cli import main as command
from nccl_teardown._job.report_file import ReportFile
from support import endings, rank
from support.comparison import EVERY_WAY
from support.launcher import NCCL_LOG, RECORDER, run

ON, OBSERVE = EVERY_WAY["on"], EVERY_WAY["observe"]
FILES = {"NCCL_TEARDOWN_REPORT_DIR": "reports"}


@pytest.fixture
def explain(capsys):
    def call(folder, *more):
        assert command(["explain", "--json", *more, str(folder)]) == 0
        return json.loads(capsys.readouterr().out)

    return call


def stored(job, index):
    return json.loads((job.folder / "reports" / f"rank-{index}.json").read_text())


def test_the_import_of_torch_loads_us_only_if_asked_and_starts_nothing():
    code = """import os, sys, torch, nccl_teardown_autoload
assert "nccl_teardown" not in sys.modules
threads, os.environ["NCCL_TEARDOWN"] = os.listdir("/proc/self/task"), " On "
sys.modules["nccl_teardown"] = None
nccl_teardown_autoload.load()
del sys.modules["nccl_teardown"]
torch._import_device_backends()
assert hasattr(torch.distributed.init_process_group.__wrapped__, "__wrapped__")
assert "nccl_teardown" in sys.modules and os.listdir("/proc/self/task") == threads
"""
    result = run(sys.executable, "-c", code)
    assert result.returncode == 0 and result.stderr.count("has no effect") == 1, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "code"), [("raise SystemExit(7)", 7), ("sys.exit(7)", 7), ("sys.exit()", 0)]
)
def test_on_sees_how_the_program_exits(ranks, how, code, explain):
    def main(how):
        import atexit

        atexit.register(lambda: rank.note(has_world=dist.is_initialized()))
        rank.init("nccl")
        nt.before_teardown(lambda: rank.note(published=True))
        if rank.index == 1:
            exec(how)
        elif "7" in how:
            rank.block()

    job = ranks(main, how=how, env=NCCL_LOG, **ON).wait()
    assert job.codes == [code and 1, code] and job[1].notes["has_world"], job
    assert ("published" in job[1].notes) == (code == 0)
    assert job[1].frees == ["Abort" if code else "Destroy"]
    assert explain(job.folder / "reports")["culprits"] == [1] * bool(code)


@pytest.mark.parametrize("fails", [False, True])
def test_on_guards_the_ranks_that_a_script_forks(ranks, fails, explain):
    def main(fails):
        import multiprocessing

        def child(index):
            dist.init_process_group("gloo", rank=index, world_size=2)
            nt.before_teardown(lambda: open(f"hook-{index}", "w").close())
            if fails and index == 1:
                raise ValueError("bad batch")
            dist.barrier()

        children = [
            multiprocessing.get_context("fork").Process(target=child, args=[n]) for n in (0, 1)
        ]
        [one.start() for one in children]
        [one.join() for one in children]
        rank.note(codes=[one.exitcode for one in children])

    job = ranks(main, size=1, fails=fails, **ON).succeed()
    assert job[0].notes["codes"] == [int(fails)] * 2, job
    assert len(list(job.folder.glob("hook-*"))) == 2 * (not fails)
    found = explain(job.folder / "reports")
    assert ("bad batch" if fails else "ended well") in found["summary"]


@pytest.mark.slow
@pytest.mark.parametrize("runner", [None, []])
def test_observe_names_the_culprit_and_ends_nothing(ranks, runner, explain):
    def main():
        from datetime import timedelta

        def next_batch():
            rank.until(lambda: os.path.exists("go"))

        with nt.guard(on_peer_failure="exit", hang_warning=2, hang_timeout=3) as guard:
            rank.init("nccl")
            assert "nccl_teardown" not in dist.destroy_process_group.__code__.co_filename
            assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
            next_batch() if rank.index == 1 else None
            dist.all_reduce(rank.tensor())
            torch.cuda.synchronize()
        assert guard.report.clean and dist.is_initialized()
        group = dist.new_group(backend="gloo", timeout=timedelta(seconds=3))
        try:
            dist.barrier(group) if rank.index == 0 else rank.until(lambda: os.path.exists("end"))
        finally:
            dist.destroy_process_group() if rank.index == 1 else None

    env = RECORDER | FILES | {"NCCL_TEARDOWN": "observe"}
    job = ranks(main, runner=runner, env=env)

    def would_have():
        file = job.folder / "reports/rank-0.json"
        return file.exists() and "hang_timeout" in file.read_text()

    assert job.until(would_have, 60) and job.codes == [None, None], job
    (job.folder / "go").touch()
    assert job.until(lambda: stored(job, 0)["ended"], 60), job
    found = explain(job.folder / "reports")
    assert found["culprits"] == [1] and len(found["would_have"]) >= 2, found
    assert stored(job, 0)["hung_seconds"] >= 3 and job[1].code is None
    (job.folder / "end").touch()
    assert job.wait(ranks=[0])[0].code == 1


def test_off_leaves_only_what_the_program_asks_for(ranks):
    def main():
        stock, place = dist.destroy_process_group, {"rank": rank.index, "world_size": 2}
        nt.install()
        with nt.guard():
            rank.init("gloo")
            assert dist.destroy_process_group is stock and "nt-monitor" not in rank.thread_names()
        dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", **place)
        nt.before_teardown(lambda: rank.note(hook=True))
        assert nt.destroy_process_group().clean

    env = FILES | {"NCCL_TEARDOWN": "OFF", "NCCL_TEARDOWN_PEER_TIMEOUT": "soon"}
    job = ranks(main, runner=[], env=env).succeed()
    assert job[0].notes == {"hook": True} and not job[0].messages
    assert not (job.folder / "reports").exists()


@pytest.mark.parametrize("trouble", ["options", "torch", "mode"])
def test_it_fails_open_with_one_warning(ranks, trouble):
    def main(trouble):
        if trouble == "options":
            os.environ.update(NCCL_TEARDOWN_REPORT_DIR="main.py/x", NCCL_TEARDOWN_PEER_TIMOUT="1")
            os.environ.update(NCCL_TEARDOWN_HANG_TIMEOUT="soon", NCCL_TEARDOWN_PORT_80_TCP="x")
        elif trouble == "torch":
            del dist.distributed_c10d._unregister_process_group
        else:
            os.environ["NCCL_TEARDOWN"] = "obsreve"
        rank.init("gloo")
        dist.destroy_process_group()
        rank.meet()

    (line,) = ranks(main, trouble=trouble, **ON).succeed()[0].messages
    words = {"options": ["REPORT_DIR", "TIMOUT", "soon"], "torch": ["support"], "mode": ["obsreve"]}
    assert all(word in line for word in words[trouble]) and "PORT" not in line.replace("REPORT", "")


@pytest.mark.parametrize("way", ["runner", "on", "neither"])
def test_the_program_beats_a_flag_which_beats_the_environment(ranks, way):
    def main():
        from nccl_teardown._job.current import current

        def values():
            options = current().options
            return [options.teardown_timeout, options.peer_timeout, options.preempt_timeout]

        nt.install(teardown_timeout=8)
        with nt.guard(peer_timeout=600):
            rank.init("gloo")
            rank.note(inside=values())
        rank.note(outside=values())
        sys.exit(3)

    env = {f"NCCL_TEARDOWN_{name}_TIMEOUT": "11" for name in ("TEARDOWN", "PEER", "PREEMPT")}
    flags = ["--teardown-timeout=12", "--peer-timeout=12", "--preempt-timeout=12"]
    entry = {"runner": {"runner": flags}, "on": ON, "neither": {}}[way]
    job, other = ranks(main, env=env | FILES, **entry).wait(), 12 if way == "runner" else 11
    assert job[0].notes == {"inside": [8, 600, other], "outside": [8, other, other]}
    assert stored(job, 1)["exit_code"] == 3 and not (job.folder / "reports/attempts").exists()


@pytest.mark.parametrize("around", ["with nt.guard():\n    {}", "nt.install()\n{}"])
def test_a_guard_and_install_write_reports(ranks, around, explain):
    def main():
        rank.init("gloo")
        1 / 0 if rank.index == 1 else dist.barrier()

    job = ranks(main, around=around, env=FILES).wait()
    assert explain(job.folder / "reports")["culprits"] == [1] and stored(job, 1)["job"], job


def test_the_runner_takes_a_pyc_in_a_folder_that_is_gone(tmp_path):
    (tmp_path / "a.py").write_text("import sys; print(sys.path[0], len(sys.path))")
    script = py_compile.compile(tmp_path / "a.py", tmp_path / "a.pyc")
    start = 'mkdir gone && cd gone && rmdir ../gone && exec "$@"'
    plain, ours = (
        run("sh", "-c", start, "sh", sys.executable, *way, script, cwd=tmp_path)
        for way in ([], ["-m", "nccl_teardown", "run"])
    )
    assert (ours.returncode, ours.stdout) == (0, plain.stdout), ours.stderr


def test_jobs_that_share_a_folder_at_the_same_time_are_all_listed(tmp_path, explain):
    """Each process plays one job, and all take the same files at once, again and again."""
    code = """import os, sys, time
from pathlib import Path
from nccl_teardown import Report
from nccl_teardown._job.report_file import ReportFile
os.fork(), os.fork()
for number in range(12):
    size, files = 1 + (os.getpid() + number) % 4, []
    for rank in range(size):
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
        os.environ.update(SLURM_JOB_ID=f"{os.getpid()}/{number}")
        files.append(ReportFile(Path(sys.argv[1])))
        files[-1].mark_start()
    time.sleep(0.1)
    for rank, file in enumerate(files):
        file.finish(Report(rank=rank), ValueError("bad") if (number % 3, rank) == (0, 0) else None)
        file.note_exit_code(0)
"""
    assert run(sys.executable, "-c", code, tmp_path).stderr == ""
    (tmp_path / "jobs/notes.json").write_text("{}")
    found = explain(tmp_path)
    assert found["totals"]["outcomes"] == {"succeeded": 32, "failed": 16}, found
    assert found["totals"]["culprit_hosts"] == {os.uname().nodename: 16}
    assert [job["problems"] for job in found["jobs"]] == [[]] * 48
    assert found["problems"] == ["jobs/notes.json is left out: it is not a rank-N.json"]
    failed = next(job for job in found["jobs"] if job["culprits"])
    assert explain(tmp_path, "--job", failed["job"])["summary"] == failed["summary"]


def test_the_summary_has_the_gpu_time_in_hangs_and_skips_a_damaged_file(
    tmp_path, monkeypatch, capsys
):
    for job, seconds in (("a\x1b", 1800), ("b", 0), ("c", 900)):
        for index in range(4):
            for name, value in {"SLURM_JOB_ID": job, "RANK": index, "WORLD_SIZE": 4}.items():
                monkeypatch.setenv(name, str(value))
            (file := ReportFile(tmp_path)).more = {"hung_seconds": seconds * bool(index)}
            file.mark_start()
            file.finish(nt.Report(rank=index), None)
    (tmp_path / "jobs/b.1/rank-0.json").write_text("{")
    assert command(["explain", str(tmp_path)]) == 0
    out, err = capsys.readouterr()
    assert "3 runs" in out and "GPU time in hangs: 3.0 hours" in out and "\x1b" not in out
    assert "jobs/b.1/rank-0.json is damaged" in err


def test_runs_of_one_name_are_told_apart_however_their_files_lie(tmp_path, explain):
    places = {"a": (".", "jobs/7.1"), "b": ("jobs/7.1", "."), "": ("attempts/1", "attempts/1")}
    for world, folders in places.items():
        for index, folder in enumerate(folders):
            about = {"job": "7", "world_size": 2, "worlds": [world] * bool(world), "host": "h"}
            about |= {"attempt": 2 if world else index, "started": world, "pid": 1}
            about["error"] = "ValueError: bad" if (world, index) == ("a", 0) else None
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            text = json.dumps(nt.Report(rank=index).to_dict() | about)
            (tmp_path / folder / f"rank-{index}.json").write_text(text)
    kinds = explain(tmp_path)["totals"]["kinds"]
    assert kinds == {"healthy": 1, "exception": 1, "unknown": 2}


def test_a_report_that_cannot_be_moved_stays_and_subfolders_are_shared(tmp_path, monkeypatch):
    def job(name):
        for variable, value in {"SLURM_JOB_ID": name, "RANK": "0", "WORLD_SIZE": "1"}.items():
            monkeypatch.setenv(variable, value)
        (file := ReportFile(tmp_path)).mark_start()
        file.finish(nt.Report(rank=0), None)

    tmp_path.chmod(0o1777)
    job("a"), job("b")
    assert (tmp_path / "jobs/a.1").stat().st_mode & 0o7777 == 0o1777
    (tmp_path / "jobs/b.1").touch()  # No folder can be made there.
    job("c")
    found = sorted(json.loads(file.read_text())["job"] for file in tmp_path.rglob("rank-0.json"))
    assert found == ["a", "b", "c"]


@pytest.mark.slow
def test_on_under_torchrun_with_its_command_unchanged(tmp_path):
    (tmp_path / "train.py").write_text("from support import endings\n\nendings.train()\n")
    torchrun = [*endings.torchrun(), "train.py"]
    endings.run(torchrun, tmp_path, "exit", env={"NCCL_TEARDOWN": "on"}).check().check_root_cause()
