"""Options as people type them, the signals that mean preemption, and the termination log."""

import json
import os
import signal
import sys
import time

import pytest
import torch.distributed as dist

import nccl_teardown as nt
from nccl_teardown._cli.run import _parser, options_from
from support import rank
from support.launcher import run

COMMAND = (sys.executable, "-m", "nccl_teardown")


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *[(text, 30) for text in ("30", "30s", " 30 S\r\n", "0.5M", "0:30", "30 seconds", "3e1")],
        *[(text, 5400) for text in ("1h30m", "1H 30Min", "1:30:00", "90:00", "1.5h")],
        ("500ms", 0.5),
    ],
)
def test_a_time_is_read_as_people_type_it(text, seconds):
    assert options_from({"peer_timeout": text}, {}).peer_timeout == seconds
    assert options_from({}, {"NCCL_TEARDOWN_EXIT_TIMEOUT": text}).exit_timeout == seconds


@pytest.mark.parametrize("text", ["s", "-5s", "10 x", "1m30", "1:5", "inf", "1,5s", "1s" * 9999])
def test_a_time_that_is_unclear_is_refused_by_name(text):
    with pytest.raises(ValueError, match="--peer-timeout must be") as raised:
        options_from({"peer_timeout": text}, {})
    assert len(str(raised.value)) < 250


@pytest.mark.parametrize(
    ("flags", "expected"),
    [([], True), (["--no-wake-proxies"], False), (["--no_wake_proxies", "--wake-proxies"], True)],
)
def test_the_last_flag_says_whether_to_wake_the_proxies(flags, expected):
    assert options_from(vars(_parser().parse_args(flags)), {}).wake_proxies is expected


def test_letter_case_and_spelling_change_nothing():
    clean = {"on_peer_failure": "report", "wake_proxies": "1", "preempt_signals": "TERM,USR1"}
    typed = {"on_peer_failure": " Report", "wake_proxies": "ON", "preempt_signals": "15, sigusr1 "}
    assert options_from(typed, {}) == options_from(clean, {}) != options_from({}, {})
    spelled = nt.guard(peer_timeout="10M", on_peer_failure="EXIT", preempt_signals="term hup")
    assert spelled._options == nt.guard(on_peer_failure="exit")._options


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"preempt_signals": "KILL"}, "can have TERM, .* but not 'KILL'"),
        ({"preempt_signals": [signal.SIGSEGV]}, "can have"),
        ({"preempt_signals": " "}, "can have"),
        ({"preempt_signals": None}, "must be signals"),
        ({"termination_log": "/absent/log"}, "its folder does not exist"),
        ({"termination_log": "/"}, "no regular file"),
        ({"termination_log": 3}, "must be a path"),
    ],
)
def test_a_wrong_option_names_its_cause(options, text):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))}.*{text}"):
        nt.guard(**options)


@pytest.mark.parametrize("given", ["--local_rank=3", "--local-rank=3"])
def test_the_launchers_local_rank_goes_to_the_script(tmp_path, given):
    (tmp_path / "show.py").write_text("import sys\nprint(*sys.argv[1:])")
    for program in (["show.py"], ["-m", "show"]):
        result = run(*COMMAND, given, "run", "--peer_timeout", "1m", *program, "x", cwd=tmp_path)
        assert (result.returncode, result.stdout) == (0, f"{given} x\n"), result.stderr


@pytest.mark.parametrize("blocked", [False, True], ids=["working", "blocked"])
@pytest.mark.slow
def test_a_chosen_signal_takes_sigterms_path(ranks, blocked):
    def main(blocked):
        rank.init("nccl")
        if rank.index == 0:
            rank.slow_save(3)
            rank.note(ready=True)
            rank.block() if blocked else None
        rank.idle()

    job = ranks(main, runner=["--preempt-signals=usr1"], blocked=blocked)
    job.wait_for_note("blocked" if blocked else "ready")
    os.kill(job[0].pid, signal.SIGUSR1)
    job.wait(ranks=[0])
    assert job[0].code == -signal.SIGUSR1 and "saved" in job[0].notes, job
    assert "went_on" not in job[0].notes
    assert job.until(lambda: "rank 0 failed: it got SIGUSR1" in job[1].err, 10), job


def test_an_inner_guards_signals_are_chained_while_it_is_open(ranks):
    def main():
        with nt.guard(preempt_signals="USR2"):
            signal.signal(signal.SIGUSR2, lambda *_: rank.note(handled=True))
            with nt.saving():
                os.kill(os.getpid(), signal.SIGUSR2)
                time.sleep(0.3)
                rank.note(handled=False)
            signal.signal(signal.SIGUSR2, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGUSR2)
        rank.idle()

    (process,) = ranks(main, size=1, runner=[]).wait()
    assert (process.code, process.notes) == (-signal.SIGUSR2, {"handled": True}), process


@pytest.mark.parametrize("ending", ["exception", "hang"])
@pytest.mark.slow
def test_the_termination_log_has_the_cause_within_its_limit(ranks, tmp_path, ending):
    def main(ending):
        from datetime import timedelta

        rank.init("gloo")
        group = dist.new_group(timeout=timedelta(seconds=3))
        if rank.index == 1 and ending == "exception":
            error = ValueError("\x1b[31m" + "é" * 9000)
            error.__notes__ = ["a long note"] * 2000 + ["the last line"]
            raise error
        rank.idle() if rank.index == 1 else dist.barrier(group)

    log = tmp_path / "log"
    log.write_text("Diagnosis: of an earlier run\nDiagnosis: stale")
    os.utime(log, (0, 0))
    mounted = log.stat().st_ino
    options = [f"--termination-log={log}", "--preempt-timeout=2"]
    assert ranks(main, size=3, runner=options, ending=ending).wait().codes == [1] * 3
    text = log.read_bytes().decode()
    assert log.stat().st_ino == mounted and log.stat().st_size <= 4096 and "\x1b" not in text
    assert text.startswith("rank 1 failed") and "\nDiagnosis: rank 1 " in text, text
    assert ("never joined barrier" if ending == "hang" else "raised ValueError") in text


def test_a_job_that_ends_well_leaves_the_termination_log_empty(ranks, tmp_path):
    def main(log):
        import contextlib

        with contextlib.suppress(ValueError), nt.guard(termination_log=log):
            rank.init("gloo")
            raise ValueError("survived")
        with open(log) as file:
            rank.note(first=file.read())
        with nt.guard():
            rank.init("gloo")

    (process,) = ranks(main, size=1, log=str(tmp_path / "log")).succeed()
    assert "survived" in process.notes["first"] and (tmp_path / "log").read_text() == ""


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["OMPI_COMM_WORLD_RANK", "CROSS_RANK"])
def test_where_the_first_exit_counts_a_hung_rank_goes_first(ranks, launcher):
    def main():
        from datetime import timedelta

        rank.init("gloo")
        group = dist.new_group(timeout=timedelta(seconds=3))
        rank.idle() if rank.index == 1 else dist.barrier(group)

    job = ranks(main, runner=["--preempt-timeout=100"], env={launcher: "0"}).wait(40, ranks=[1])
    assert not job.until(lambda: job[0].code is not None, 1.5), job
    assert job.wait().codes == [1, 1]


@pytest.mark.parametrize(
    ("env", "codes"), [({}, [-15, 7, 1]), ({"SLURM_STEP_NUM_TASKS": "3"}, [1, 7, 1])]
)
def test_where_the_highest_code_counts_a_signalled_peer_does_not_hide_it(ranks, env, codes):
    def main():
        import atexit

        rank.init("gloo")
        if rank.index == 2:
            atexit.register(lambda: (rank.note(exiting=True), rank.idle()))
            dist.recv(rank.tensor("gloo"), 1)
        rank.idle() if rank.index == 0 else sys.exit(7)

    job = ranks(main, size=3, runner=[], env=env).wait(ranks=[1])
    job.wait_for_note("exiting", 2)
    for process in (job[0], job[2]):
        os.kill(process.pid, signal.SIGTERM)
    assert job.wait().codes == codes, job


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "env", "warned"),
    [
        ([], {"TORCHELASTIC_RUN_ID": "a"}, []),
        ([], {"OMPI_COMM_WORLD_RANK": "0"}, ["25 s, but mpirun sends SIGKILL 1 s"]),
        (["--kill-delay=2m"], {"NCCL_TEARDOWN_PREEMPT_TIMEOUT": "3M"}, ["180 s, but the launcher"]),
        (
            ["--preempt-timeout", "1m"],
            {
                "TORCHELASTIC_RUN_ID": "a",
                "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "90",
                "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            },
            ["60 s, but Kubernetes sends SIGKILL 30 s after SIGTERM by default"],
        ),
    ],
)
def test_doctor_warns_of_a_launcher_that_kills_sooner(arguments, env, warned):
    found = json.loads(run(*COMMAND, "doctor", "--json", *arguments, env=env).stdout)["warnings"]
    assert len(found) == len(warned) and all(map(str.__contains__, found, warned)), found
