"""What NCCL's own status service, RAS, knows of this process's communicators."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import _core
from .._base import timing
from .._base.ranks import named
from .._errors import one_line
from .._report import Diagnosis
from .._report import DiagnosisKind as Kind

FIRST_VERSION = 22807  # The first that answers in JSON.
_DEFAULT_ADDRESS = "localhost:28028"
_LARGEST_ANSWER = 64 << 20
_LARGEST_COMMUNICATOR, _PIECE = 8 << 20, 64 << 10
_TRIES = 4


def _ask(host: str, port: int) -> list[dict[str, Any]]:
    with socket.create_connection((host, port), timing.RAS_LIMIT) as link:
        link.sendall(b"SET FORMAT json\nSTATUS\n")
        with link.makefile("rb") as answer:
            text = answer.read(_LARGEST_ANSWER)
    listed = json.loads(text[text.index(b"{") :])["communicators"]
    return [comm for comm in listed if any(rank["pid"] == os.getpid() for rank in comm["ranks"])]


class Known(NamedTuple):
    """A communicator of this process's. `ranks` are its members' numbers in the world."""

    name: str
    handle: int
    ranks: Sequence[int] = ()


def known(comm: Any) -> Known:
    try:
        return Known(comm.name, comm._native.handle())
    except RuntimeError:  # Its teardown has begun.
        return Known(comm.name, 0)


def _first_found(memory: int, start: int, hashes: list[bytes]) -> int | None:
    """In small pieces, which the allocator does not keep."""
    with contextlib.suppress(OSError):  # The end of what is mapped.
        for address in range(start, start + _LARGEST_COMMUNICATOR, _PIECE):
            data = os.pread(memory, _PIECE, address)
            if found := [(data.find(hash_), n) for n, hash_ in enumerate(hashes) if hash_ in data]:
                return min(found)[1]
    return None


def _name(listed: list[dict[str, Any]], own: Sequence[Known]) -> None:
    """RAS gives only a hash, and NCCL has no call for that. So we look for it behind each handle,
    through the kernel, which makes the read harmless even if the communicator has been freed."""
    with (
        contextlib.suppress(OSError, ValueError, KeyError, OverflowError, IndexError),
        open("/proc/self/mem", "rb", buffering=0) as memory,
    ):
        hashes = [int(comm["hash"], 16).to_bytes(8, sys.byteorder) for comm in listed]
        for one in (one for one in own if one.handle):
            if (index := _first_found(memory.fileno(), one.handle, hashes)) is not None:
                (comm := listed[index])["name"] = one.name
                for rank in (*comm["ranks"], *comm.get("missing_ranks", ())) if one.ranks else ():
                    rank["rank"] = one.ranks[rank["rank"]]


def communicators(own: Sequence[Known] = ()) -> list[dict[str, Any]] | None:
    """None unless this process runs RAS itself, and that answers. Those of `own` get a "name". Can
    block for ever.

    Every process of the machine may listen on the same port, so an answer can be another job's.
    """
    host, _, port = os.environ.get("NCCL_RAS_ADDR", _DEFAULT_ADDRESS).rpartition(":")
    if not port.isdecimal() or int(port) not in _core.listening_ports():
        return None
    for _ in range(_TRIES):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if ours := _ask(host.strip("[]"), int(port)):
                _name(ours, own)
                return ours
    return None


def _origin(rank: dict[str, Any]) -> str:
    return one_line(f"{rank['host']}, pid {rank['pid']}"[:100])


def _trouble(comm: dict[str, Any]) -> Diagnosis | None:
    name = repr(one_line(comm["name"][:80])) if "name" in comm else one_line(str(comm["hash"])[:20])
    where = f"communicator {name} of {int(comm['size'])} ranks"
    if missing := [int(rank["rank"]) for rank in comm.get("missing_ranks", ())]:
        return Diagnosis(
            Kind.FROZEN, sorted(missing), f"{named(missing)} of {where} did not answer RAS."
        )
    ranks = comm["ranks"]
    for name in ranks[0]["collective_counts"]:
        counts = {int(rank["rank"]): int(rank["collective_counts"][name]) for rank in ranks}
        most = max(counts.values())
        if behind := sorted(rank for rank, count in counts.items() if count < most):
            is_lone = Counter(counts.values())[most] == 1 < len(behind)
            culprits = [rank for rank in counts if rank not in behind] if is_lone else behind
            origin = next(_origin(rank) for rank in ranks if rank["rank"] == culprits[0])
            who = named(culprits) + (f" ({origin})" if len(culprits) == 1 else "")
            what = f"{one_line(str(name)[:40])} #{most} on {where}"
            text = (
                f"{who} started {what}, and no other did"
                if is_lone
                else f"{who} never joined {what}"
            )
            return Diagnosis(Kind.SKIPPED, culprits, f"{text}, by NCCL's own counts.")
    if failed := [int(rank["rank"]) for rank in ranks if rank["status"]["async_error"]]:
        return Diagnosis(
            Kind.NETWORK_ERROR, [], f"NCCL has an error on {named(failed)} of {where}."
        )
    return None


def has_endless_work(*, all_have_finished: bool) -> bool:
    """Whether this process has started a collective that can never end: a member has gone, or has
    started fewer and is to start no more. Can block for ever."""
    for comm in communicators() or ():
        with contextlib.suppress(ValueError, KeyError, TypeError):
            own = [rank for rank in comm["ranks"] if rank["pid"] == os.getpid()]
            counts = [rank["collective_counts"] for rank in comm["ranks"]]
            is_ahead = any(
                int(theirs[name]) < int(count)
                for rank in own
                for name, count in rank["collective_counts"].items()
                for theirs in counts
            )
            has_error = any(rank["status"]["async_error"] for rank in own)
            if has_error or comm.get("missing_ranks") or (is_ahead and all_have_finished):
                return True
    return False


def diagnose(listed: list[dict[str, Any]] | None) -> Diagnosis:
    """Culprits are ranks of the communicator that the summary names."""
    if listed is None:
        return Diagnosis(Kind.UNKNOWN, [], "the cause is unknown. NCCL's RAS gave no answer here.")
    found: list[Diagnosis] = []
    for comm in listed:
        with contextlib.suppress(ValueError, KeyError, TypeError, IndexError):
            found += filter(None, [_trouble(comm)])
    if not found:
        text = (
            "the cause is unknown. By NCCL's own counts, all ranks have made the same collectives."
        )
        return Diagnosis(Kind.UNKNOWN, [], text)
    if any(
        other.culprits != found[0].culprits for other in found
    ):  # One may only follow from another.
        return Diagnosis(Kind.UNKNOWN, [], " ".join(one.summary for one in found[:3]))
    return found[0]
