"""Adopting a bare handle, and bad input, with the real NCCL on the simulated device."""

import os

import nccl_teardown as nt
from support import rank


def test_an_int_or_a_pointer_is_adopted_once(raw_ranks):
    def main():
        import ctypes
        import gc

        import pytest

        me = rank.raw()
        before = rank.live_blocks()
        handle = ctypes.c_void_p()
        assert me.nccl.ncclCommInitAll(ctypes.byref(handle), 1, (ctypes.c_int * 1)(5)) == 0
        assert nt.async_error(handle) is nt.NcclResult.SUCCESS
        with pytest.raises(ValueError, match="on device 5, not 1"):
            nt.Communicator.adopt(handle, device=1)
        comm = nt.Communicator.adopt(handle, name="tp")
        with pytest.raises(ValueError, match="already adopted"):
            nt.Communicator.adopt(handle.value)
        with pytest.warns(ResourceWarning, match="'tp'.* never destroyed"):
            del comm
            gc.collect()
        assert rank.live_blocks() > before
        comm = nt.Communicator.adopt(handle.value)
        assert comm.handle == handle.value
        assert comm.destroy().clean and rank.live_blocks() == before

    raw_ranks(main, size=1).succeed()


def test_bad_input_is_named_and_touches_nothing(raw_ranks):
    def main():
        import copy
        import ctypes

        import pytest

        me = rank.raw()
        comm, other = me.connect("a"), me.connect("b")
        adopt, create, identity = nt.Communicator.adopt, nt.Communicator.create, nt.unique_id()
        for kind, text, call in [
            (ValueError, "null", lambda: adopt(0)),
            (ValueError, "null", lambda: adopt(ctypes.c_void_p())),
            (ValueError, "null", lambda: nt.async_error(0)),
            (ValueError, "not an address", lambda: adopt(-8)),
            (ValueError, "does not point", lambda: adopt(4096)),
            (ValueError, "already adopted", lambda: adopt(comm.handle)),
            (TypeError, "not str", lambda: adopt("0x10")),
            (TypeError, "not bool", lambda: adopt(True)),
            (TypeError, "adopt", nt.Communicator),
            (TypeError, "copied", lambda: copy.copy(comm)),
            (ValueError, "128 bytes", lambda: create(b"x", 0, 1)),
            (ValueError, "all zeros", lambda: create(bytes(128), 0, 1)),
            (TypeError, "send its bytes", lambda: create(list(identity), 0, 1)),
            (ValueError, "must be a GPU", lambda: create(identity, 0, 1, device="cpu")),
            (ValueError, "rank must be", lambda: create(identity, 2, 2)),
            (ValueError, "device 8 does not exist", lambda: create(identity, 0, 1, device=8)),
            (ValueError, "timeout", lambda: comm.destroy(timeout=-1)),
            (ValueError, "timeout", lambda: comm.abort(timeout=float("nan"))),
            (TypeError, "timeout", lambda: nt.teardown([comm], timeout=None)),
            (ValueError, "grace", lambda: nt.teardown([comm], timeout=1, grace=2)),
            (ValueError, "'kill'", lambda: nt.teardown([comm], mode="kill")),
            (ValueError, "'kill'", lambda: nt.teardown([comm, other], mode={other: "kill"})),
            (ValueError, "not being torn down", lambda: nt.teardown([comm], mode={other: "abort"})),
            (TypeError, "Communicator", lambda: nt.teardown([comm, other.handle])),
            (TypeError, "not 'a'", lambda: nt.teardown("a")),
            (TypeError, "adopt", lambda: nt.status(comm.handle)),
            (TypeError, "graphs", lambda: nt.teardown(comm, graphs=[other])),
            (ValueError, "peer_timeout", lambda: comm.destroy(peer_timeout=-1)),
            (ValueError, "per-thread", lambda: nt.status(comm, 2)),
            (ValueError, "not 300", lambda: nt.status(comm, ctypes.c_void_p(300))),
            (TypeError, "error", lambda: nt.teardown([comm], error="boom")),
        ]:
            with pytest.raises(kind, match=text):
                call()
        assert comm.status().phase == other.status().phase == "ready"
        assert rank.outcomes(nt.teardown([comm, other, comm])) == [("destroyed", "requested")] * 2

    raw_ranks(main, size=1).succeed()


def test_the_child_of_a_fork_cannot_touch_what_it_inherited(raw_ranks):
    def main():
        import ctypes

        import pytest

        me = rank.raw()
        comm, loose = me.connect("a"), ctypes.c_void_p()
        assert me.nccl.ncclCommInitAll(ctypes.byref(loose), 1, None) == 0
        handle = comm.handle
        if (child := os.fork()) == 0:
            for call in (
                comm.destroy,
                comm.abort,
                comm.status,
                lambda: nt.teardown([comm]),
                lambda: nt.Communicator.adopt(handle),
                lambda: nt.Communicator.adopt(loose),
            ):
                with pytest.raises(RuntimeError, match="inherited across a fork"):
                    call()
            os._exit(42)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 42
        assert nt.teardown([comm, nt.Communicator.adopt(loose)]).clean

    raw_ranks(main, size=1).succeed()
