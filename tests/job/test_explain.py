"""Diagnoses, report files and `explain`, with real ranks on the simulated device."""

import json
import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from nccl_teardown._cli import main as command
from support import rank
from support.launcher import RECORDER, run

OLD_REPORT = Path(__file__).parents[1] / "unit" / "report_v1.json"


@pytest.fixture
def explain(capsys):
    def call(folder):
        assert command(["explain", "--json", str(folder)]) == 0
        return json.loads(capsys.readouterr().out)

    return call


def diagnoses(job):
    return [line for process in job for line in process.messages if "diagnosis: " in line]


def hang_in_a_loader():
    from datetime import timedelta

    def next_batch():
        time.sleep(300)

    rank.init("nccl")
    group = dist.new_group(group_desc="dp")
    dist.all_reduce(rank.tensor(), group=group)
    torch.cuda.synchronize()
    rank.meet()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2), group)
    if rank.index == 2:
        next_batch()
    dist.all_reduce(rank.tensor(), group=group)
    torch.cuda.synchronize()


@pytest.mark.slow
def test_a_hung_rank_is_named_once_in_the_log_and_by_every_node_and_explain(torchruns):
    variables = RECORDER | {"TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}
    job = torchruns(hang_in_a_loader, [1, 2], runner=["--report-dir=reports"], env=variables).wait()
    (line,) = diagnoses(job.ranks)
    summary = line.partition("diagnosis: ")[2]
    assert summary.startswith("rank 2 (") and "It was in next_batch (main.py:" in summary
    assert 'never joined all_reduce #2 on group "dp" (ranks 0-2)' in summary
    assert job.root_cause(1)[0] == 2 and all(summary in job.root_cause(n)[2] for n in (0, 1)), job

    code = (
        "import sys; from nccl_teardown._cli import main; main(); assert 'torch' not in sys.modules"
    )
    told = run(sys.executable, "-c", code, "explain", job.folder / "reports")
    assert told.returncode == 0 and told.stdout.startswith(summary), told
    assert (
        told.stdout.index("\nrank 2: ")
        < re.search(r"\nranks? 0", told.stdout).start()
        < told.stdout.index("What to try")
    )


@pytest.mark.slow
def test_with_the_recorder_off_it_says_less_and_says_so(ranks, explain):
    names = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_NCCL_DUMP_ON_TIMEOUT")
    variables = dict.fromkeys(names, "0")
    flags = ["--report-dir=.", "--preempt-timeout=1"]
    found = explain(ranks(hang_in_a_loader, size=3, runner=flags, env=variables).wait().folder)
    assert found["culprits"] == [2] and "flight recorder was off" in found["summary"], found


@pytest.mark.slow
def test_the_explicit_call_has_a_diagnosis_with_no_guard(ranks, nccl_backend):
    def main(backend):
        from torch.distributed.device_mesh import init_device_mesh

        rank.init(backend)
        group = init_device_mesh("cuda", (2, 1), mesh_dim_names=("dp", "tp"))["dp"].get_group()
        dist.all_reduce(rank.tensor(), group=group)
        torch.cuda.synchronize()
        if rank.index == 0:
            rank.stall(group)
        rank.meet()
        report = nt.destroy_process_group(timeout=10, grace=2)
        assert nt.Report.from_dict(report.to_dict()) == report
        rank.note(culprits=report.diagnosis.culprits)

    job = ranks(main, backend=nccl_backend, env=RECORDER).succeed()
    assert [process.notes for process in job] == [{"culprits": [1]}] * 2 and len(
        diagnoses(job)
    ) == 1
    assert "ranks 0-1]" in job[0].err and all("[rank " in line for p in job for line in p.messages)


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.slow
def test_a_stuck_subgroup_is_explained_and_the_job_goes_on(ranks, guarded):
    def main():
        _, group = rank.init("nccl", 1)
        if rank.index == 0:
            rank.stall(group)
        rank.note(culprits=nt.destroy_process_group(group, timeout=10, grace=2).diagnosis.culprits)
        assert nt.destroy_process_group().diagnosis is None

    job = ranks(main, runner=[] if guarded else None, env=RECORDER).succeed()
    assert [process.notes for process in job] == [{"culprits": [1]}] * 2, job


@pytest.mark.slow
def test_a_healthy_or_slow_job_blames_nobody(ranks, explain):
    def main():
        rank.init("gloo")
        time.sleep(4 * rank.index)

    job = ranks(
        main, runner=["--report-dir=.", "--peer-timeout=0.5", "--teardown-timeout=4"]
    ).succeed()
    assert (explain(job.folder)["kind"], explain(job.folder)["culprits"]) == ("late", []), job
    job = ranks(main, runner=["--report-dir=."]).succeed()
    assert explain(job.folder)["kind"] == "healthy" and not diagnoses(job)


@pytest.mark.parametrize("operation", ["dist.all_reduce(x)", "dist.recv(x, 1)"])
@pytest.mark.slow
def test_a_rank_that_waits_for_a_finished_one_fails_the_job_even_if_it_only_reports(
    ranks, operation
):
    def main(operation):
        with nt.guard():
            rank.init("nccl")
            x = rank.tensor()
            dist.recv(x, 1) if rank.index == 0 else dist.send(x, 0)
            if rank.index == 0:
                eval(operation)
            torch.cuda.synchronize()

    job = ranks(main, operation=operation, env=RECORDER).wait(40, ranks=[1])
    assert job[1].code == 1 and "TeardownError: rank 1 (" in job[1].err, job


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
@pytest.mark.parametrize("peer", ["deadlocked", "slow"])
@pytest.mark.slow
def test_an_error_behind_a_blocked_finally_is_printed_and_only_a_cycle_fails(ranks, backend, peer):
    def main(backend, peer):
        def reduce(group=None):
            dist.all_reduce(rank.tensor(backend), group=group)
            backend == "gloo" or torch.cuda.synchronize()

        _, other = rank.init(backend, 1)
        try:
            if rank.index == 1:
                raise ValueError("loss is" + " NaN")
            if peer == "slow":
                from pathlib import Path

                rank.until(lambda: "NaN" in Path("1.err").read_text())
                time.sleep(4)
            reduce(other if peer == "deadlocked" else None)
        except ValueError:
            reduce()

    job = ranks(main, runner=["--report-dir=."], env=RECORDER, backend=backend, peer=peer).wait()
    assert peer == "deadlocked" or "evidence" not in (job.folder / "rank-1.json").read_text()
    assert job.codes == [int(peer == "deadlocked")] * 2, job
    assert (
        job[1].err.count("blocked while handling") == 1 and "ValueError: loss is NaN" in job[1].err
    )


@pytest.mark.parametrize("failing", [[1], [1, 2]])
@pytest.mark.slow
def test_a_barrier_in_a_finally_against_ddps_all_reduce_fails_with_the_error(
    ranks, explain, failing
):
    def main(failing):
        rank.init("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        try:
            for step in range(4):
                if step == 3 and rank.index in failing:
                    raise ValueError("corrupt sample")
                model(torch.ones(4)).sum().backward()
        finally:
            dist.barrier()

    job = ranks(main, size=3, runner=["--report-dir=."], env=RECORDER, failing=failing).wait(100)
    found = explain(job.folder)
    assert job.codes == [1] * 3 and "corrupt sample" in found["summary"], job
    assert found["kind"] == "exception" and found["culprits"] in ([1], [failing[-1]], failing)


def test_ras_names_the_rank_that_a_raw_communicator_waits_for(raw_ranks):
    def main():
        from nccl_teardown._communicators import ras

        me = rank.raw()
        comm = me.connect("dp")
        if rank.index == 0:
            me.all_reduce(comm)
            found = nt.teardown([comm], timeout=10, grace=3).diagnosis
            rank.note(culprits=found.culprits, summary=found.summary)
            rank.note(has_ras=comm._library.version >= ras.FIRST_VERSION)
        rank.meet()

    from nccl_teardown._cli.launch import free_port

    notes = raw_ranks(main, env={"NCCL_RAS_ADDR": f"127.0.0.1:{free_port()}"}).wait()[0].notes
    words = (
        "never joined AllReduce #2 on communicator 'dp'"
        if notes["has_ras"]
        else "RAS gave no answer"
    )
    assert notes["culprits"] == [1] * notes["has_ras"] and words in notes["summary"]


@pytest.mark.slow
def test_a_killed_rank_never_shows_the_last_runs_report_and_a_restart_keeps_it(
    ranks, tmp_path, explain
):
    def main(how):
        if rank.index == 1 and how == "killed early":
            os.kill(os.getpid(), signal.SIGKILL)
        if how != "killed early":
            rank.init("gloo")
        if rank.index == 1 and how == "fails":
            raise ValueError("bad batch")

    folder = tmp_path / "reports"
    for attempt, how in enumerate(["fails", "succeeds", "killed early"]):
        variables = {"TORCHELASTIC_RESTART_COUNT": str(attempt), "TORCHELASTIC_RUN_ID": "job-7"}
        job = ranks(main, runner=[f"--report-dir={folder}"], env=variables, how=how).wait()
    last = json.loads((folder / "rank-1.json").read_text())
    assert (last["clean"], last["ended"], last["pid"], last["attempt"]) == (
        False,
        False,
        job[1].pid,
        2,
    )
    assert (
        "rank 1" in explain(folder)["summary"]
        and explain(folder / "attempts/2")["kind"] == "healthy"
    )
    first = json.loads((folder / "attempts/1/rank-1.json").read_text())
    assert (first["job"], first["attempt"], first["exit_code"]) == ("job-7", 0, 1)
    assert first["host"] and first["time"] and 'raise ValueError("bad batch")' in first["traceback"]
    assert explain(folder / "attempts/1")["culprits"] == [1]


def test_a_spawned_child_that_imports_the_script_again_leaves_the_ranks_report(ranks, tmp_path):
    script, folder = tmp_path / "train.py", tmp_path / "reports"
    script.write_text(
        "import multiprocessing, nccl_teardown as nt\n"
        "nt.install()\n"
        "if __name__ == '__main__':\n"
        "    import torch.distributed as dist\n"
        "    dist.init_process_group('gloo')\n"
        "    child = multiprocessing.get_context('spawn').Process(target=print)\n"
        "    child.start()\n"
        "    child.join(60)\n"
    )
    variables = {"NCCL_TEARDOWN_REPORT_DIR": str(folder)}
    (process,) = ranks(script, size=1, runner=[], env=variables).succeed()
    assert [json.loads(f.read_text())["pid"] for f in folder.rglob("*.json")] == [process.pid]


def test_reports_from_before_diagnoses_are_explained(tmp_path, explain):
    errors = ["PeerFailedError: rank 1 failed: ValueError: bad", "ValueError: bad"]
    for index, error in enumerate(errors):
        old = json.loads(OLD_REPORT.read_text()) | {"rank": index, "error": error}
        (tmp_path / f"rank-{index}.json").write_text(json.dumps(old), "utf-8-sig")
    assert explain(tmp_path)["summary"] == "rank 1 raised ValueError: bad."


def test_damaged_missing_and_foreign_files_are_named(tmp_path, explain, capsys):
    with pytest.raises(SystemExit, match="2"):
        command(["explain", str(tmp_path)])
    assert "no usable rank-N.json" in capsys.readouterr().err
    shutil.copy(OLD_REPORT, tmp_path / "rank-3.json")
    shutil.copy(OLD_REPORT, tmp_path / "rank-1.json")
    (tmp_path / "rank-0.json").write_text('{"schema_version": 1, "ra')
    (tmp_path / "config.json").write_text("{}")
    found = explain(tmp_path)
    problems = "\n".join(found["problems"])
    for words in (
        "rank-0.json is damaged",
        "report of rank 3",
        "config.json",
        "no report for ranks 0-2",
    ):
        assert words in problems
    assert (found["kind"], found["culprits"]) == ("unknown", [])


def write_report(folder, index, **more):
    folder.mkdir(parents=True, exist_ok=True)
    data = nt.Report(rank=index).to_dict() | {"world_size": 3, "host": f"node-{index}", "pid": 7}
    times = dict.fromkeys(("started", "time"), more.pop("at", "2026-01-01T12:00:00+00:00"))
    (folder / f"rank-{index}.json").write_text(json.dumps(data | times | more))


def test_a_run_is_told_by_its_world_whatever_the_clocks_and_the_folders(tmp_path, explain):
    write_report(tmp_path / "a", 0, worlds=["new"], at="2026-01-01T13:00:00+00:00")
    write_report(tmp_path / "b", 1, worlds=["new"], error="ValueError: bad")
    write_report(tmp_path / "b", 2, worlds=["old"], ended=False, at="2026-01-01T12:59:59+00:00")
    found = explain(tmp_path)
    assert (found["culprits"], found["hosts"]) == ([1], ["node-1"])
    assert "an earlier run: rank-2.json" in found["problems"][0]


def test_text_that_the_locale_lacks_is_escaped(tmp_path):
    write_report(tmp_path, 0, error="ValueError: no column \u6570")
    told = run(
        sys.executable,
        "-m",
        "nccl_teardown",
        "explain",
        tmp_path,
        env={"PYTHONIOENCODING": "latin-1"},
    )
    assert told.returncode == 0 and "no column \\u6570" in told.stdout, told


def test_too_little_memory_is_said_plainly(tmp_path, monkeypatch, capsys):
    write_report(tmp_path, 0)
    monkeypatch.setattr(Path, "read_bytes", lambda _: bytes(1 << 60))
    with pytest.raises(SystemExit, match="2"):
        command(["explain", str(tmp_path)])
    assert "not enough memory" in capsys.readouterr().err


def test_files_with_evidence_from_the_last_release_still_open(explain):
    found = explain(OLD_REPORT.with_name("reports_with_evidence"))
    assert (found["kind"], found["culprits"], found["problems"]) == ("hung", [2], [])


def test_the_host_of_a_culprit_is_known_without_its_file(ranks, explain):
    def main():
        rank.init("gloo")
        os.kill(os.getpid(), signal.SIGKILL) if rank.index == 2 else dist.barrier()

    folder = ranks(main, size=3, runner=["--report-dir=."]).wait().folder
    (folder / "rank-2.json").unlink()
    found = explain(folder)
    assert (found["culprits"], found["hosts"]) == ([2], [os.uname().nodename]), found


def test_ranks_that_all_raise_the_same_error_have_no_culprit(torchruns, explain):
    def main():
        rank.init("gloo")
        os.stat(f"shard-{rank.index}")

    found = explain(torchruns(main, [3], runner=["--report-dir=."]).wait().folder)
    assert found["culprits"] == [] and "FileNotFoundError" in found["summary"], found


@pytest.mark.parametrize("runner", [None, []])
@pytest.mark.slow
def test_an_aborted_block_says_which_rank_was_missing(ranks, runner):
    def main():
        from nccl_teardown._base import library
        from nccl_teardown._communicators import ras

        rank.init("nccl")
        link = dist.new_group([0, 2], group_desc="link")
        if rank.index != 1:
            dist.all_reduce(rank.tensor(), group=link)
        torch.cuda.synchronize()
        rank.meet()
        if rank.index == 0:
            try:
                with nt.abort_after(5, link):
                    dist.all_reduce(rank.tensor(), group=link)
            except nt.AbortedError as error:
                rank.note(culprits=error.report.diagnosis.culprits, text=str(error))
                rank.note(has_ras=library.load().version >= ras.FIRST_VERSION)
        rank.meet()
        os._exit(0)

    from nccl_teardown._cli.launch import free_port

    variables = RECORDER | {"NCCL_RAS_ADDR": f"127.0.0.1:{free_port()}"}
    notes = ranks(main, size=3, runner=runner, env=variables).succeed()[0].notes
    is_known = runner is not None or notes["has_ras"]
    assert notes["culprits"] == [2] * is_known and ("rank 2" in notes["text"]) == is_known, notes


@pytest.mark.slow
def test_work_that_a_subgroups_teardown_lost_keeps_that_diagnosis(torchruns):
    def main():
        _, group = rank.init("nccl", 1)
        if rank.index == 0:
            rank.stall(group)
        nt.destroy_process_group(group, timeout=10, grace=2).raise_for_status()

    job = torchruns(main, [2], runner=[], env=RECORDER).wait()
    assert job.root_cause(0)[0] == 1 and "never joined" in job.root_cause(0)[2], job
