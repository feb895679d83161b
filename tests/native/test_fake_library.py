"""The Python layer on the fake library, which presents itself as RCCL."""

import pytest

import nccl_teardown as nt
from support import rank
from support.launcher import TESTS, run

FINALIZE, DESTROY, ABORT = 2, 3, 4
FAILS, HANGS = 2, 3
FINALIZES, REVOKES = "fakeProgramFinalizes", "fakeProgramRevokes"


def build(path, *flags):
    source = TESTS / "fake_nccl" / "fake_nccl.cpp"
    result = run(
        "c++", "-std=c++17", "-shared", "-fPIC", "-Wl,-Bsymbolic", *flags, source, "-o", path
    )
    assert result.returncode == 0, result.stderr
    return str(path)


@pytest.fixture(scope="module")
def rccl(tmp_path_factory):
    return build(tmp_path_factory.mktemp("fake") / "librccl.so.1", "-DFAKE_VERSION=22707")


def scripted(path, blocking, stuck, error, failure, faults, mode, programs_call):
    import ctypes

    fake = ctypes.CDLL(path)
    fake.fakeCreate.restype = ctypes.c_void_p
    fake.fakeViolation.restype = ctypes.c_char_p
    # The version makes the fake punish a two-phase abort, which RCCL must never be given.
    fields = [22105, 3, blocking, stuck, error, 0, 0, failure]
    fields += [faults.get(call, 0) for call in range(7)]
    handle = ctypes.c_void_p(fake.fakeCreate((ctypes.c_int * 15)(*fields)))
    comm = nt.Communicator.adopt(handle, device=3, library=path)
    if programs_call:
        getattr(fake, programs_call)(handle)
    status = comm.status()
    (result,) = nt.teardown([comm], timeout=1.5, grace=0.5, mode=mode).results
    assert fake.fakeViolation(handle) is None
    rank.note(result=[result.outcome, result.reason, result.detail], error=status.error.name)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ({}, ["destroyed", "requested", ""]),
        ({"stuck": 1}, ["aborted", "grace_expired", ""]),
        ({"programs_call": FINALIZES}, ["destroyed", "requested", ""]),
        ({"programs_call": FINALIZES, "blocking": 0}, ["destroyed", "requested", ""]),
        ({"programs_call": FINALIZES, "blocking": 0, "stuck": 1}, ["aborted", "grace_expired", ""]),
        ({"programs_call": REVOKES, "stuck": 1}, ["destroyed", "requested", ""]),
        ({"error": 42}, ["aborted", "nccl_error", "UNKNOWN_42"]),
        ({"faults": {FINALIZE: FAILS}}, ["aborted", "nccl_error", "INTERNAL_ERROR"]),
        ({"faults": {DESTROY: FAILS}, "failure": 4}, ["aborted", "nccl_error", "INVALID_ARGUMENT"]),
        ({"faults": {DESTROY: HANGS}}, ["abandoned", "deadline", "still in ncclCommDestroy"]),
        ({"faults": {FINALIZE: HANGS}}, ["abandoned", "deadline", "still in ncclCommFinalize"]),
        (
            {"faults": {DESTROY: FAILS}},
            ["failed", "call_failed", "ncclCommDestroy returned INTERNAL_ERROR"],
        ),
        (
            {"faults": {ABORT: FAILS}, "mode": "abort"},
            ["failed", "call_failed", "ncclCommAbort returned INTERNAL_ERROR"],
        ),
    ],
)
def test_the_result_says_what_the_library_did(launcher_with, rccl, script, expected):
    defaults = {"blocking": 1, "stuck": 0, "error": 0, "failure": 3, "faults": {}}
    defaults |= {"mode": "auto", "programs_call": None}
    job = launcher_with(simulated=False)(scripted, size=1, path=rccl, **defaults | script).succeed()
    assert job[0].notes["result"] == expected


def test_an_unusable_library_is_refused_by_name(launcher_with, rccl, tmp_path):
    def main(rccl, old, partial):
        import ctypes

        import pytest

        block = ctypes.create_string_buffer(64)
        with pytest.raises(RuntimeError, match="no NCCL found"):
            nt.Communicator.adopt(ctypes.addressof(block))
        with pytest.raises(RuntimeError, match="is not loaded"):
            nt.Communicator.adopt(ctypes.addressof(block), library=rccl)
        with pytest.raises(RuntimeError, match=r"no NCCL found.*absent"):
            nt.unique_id(library="/absent/libnccl.so.2")
        with pytest.raises(RuntimeError, match=r"21701, and 2\.18 or later"):
            nt.unique_id(library=old)
        with pytest.raises(RuntimeError, match="ncclCommFinalize is missing"):
            nt.unique_id(library=partial)
        with pytest.raises(RuntimeError, match="several copies"):
            nt.Communicator.adopt(ctypes.addressof(block))

    old = build(tmp_path / "libnccl.so.2.17", "-DFAKE_VERSION=21701")
    partial = build(tmp_path / "libnccl.so.2", "-DncclCommFinalize=renamed")
    launcher_with(simulated=False)(main, size=1, rccl=rccl, old=old, partial=partial).succeed()
