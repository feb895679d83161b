"""What NCCL's own status service, RAS, knows of this process's communicators."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from .. import _core
from .._base import timing
from .._base.ranks import named
from .._base.stop import Cause
from .._errors import NcclResult, one_line
from .._report import Diagnosis, Reason
from .._report import DiagnosisKind as Kind

FIRST_VERSION = 22807  # The first that answers in JSON.
_DEFAULT_ADDRESS = "localhost:28028"
_LARGEST_ANSWER = 64 << 20
_LARGEST_COMMUNICATOR, _PIECE = 8 << 20, 64 << 10
_TRIES = 4

Listing = list[dict[str, Any]]  # Communicators, as RAS describes them.


def _ask(host: str, port: int) -> Listing:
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


def _first_found(memory: int, start: int, hashes: list[bytes]) -> int | None:
    """In small pieces, which the allocator does not keep."""
    with contextlib.suppress(OSError):  # The end of what is mapped.
        for address in range(start, start + _LARGEST_COMMUNICATOR, _PIECE):
            data = os.pread(memory, _PIECE, address)
            if found := [(data.find(hash_), n) for n, hash_ in enumerate(hashes) if hash_ in data]:
                return min(found)[1]
    return None


def _name(listed: Listing, own: Sequence[Known]) -> None:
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


def communicators(own: Sequence[Known] = ()) -> Listing | None:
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


def _has_error(rank: dict[str, Any]) -> bool:
    return NcclResult(int(rank["status"]["async_error"])).is_error


def _own_ranks(comm: dict[str, Any]) -> list[dict[str, Any]]:
    return [rank for rank in comm["ranks"] if rank["pid"] == os.getpid()]


def _ranks_behind(comm: dict[str, Any]) -> list[int]:
    """Those that have started fewer collectives of some kind than this process has."""
    started = [pair for own in _own_ranks(comm) for pair in own["collective_counts"].items()]
    return [
        int(rank["rank"])
        for rank in comm["ranks"]
        if any(int(rank["collective_counts"][name]) < int(count) for name, count in started)
    ]


def _is_silent(missing: dict[str, Any]) -> bool:
    """Otherwise its process has answered, and no longer has the communicator."""
    return bool(missing["status"]["unresponsive"] or missing["status"]["considered_dead"])


def _has_gone(comm: dict[str, Any], missing: dict[str, Any]) -> bool:
    """Whether it has freed the communicator or has ended. Silence alone shows neither."""
    if not _is_silent(missing):
        return True
    if any(missing["host"] == own["host"] for own in _own_ranks(comm)):
        return not os.path.exists(f"/proc/{int(missing['pid'])}")
    return bool(missing["status"]["considered_dead"])


def _trouble(comm: dict[str, Any]) -> Diagnosis | None:
    name = repr(one_line(comm["name"][:80])) if "name" in comm else one_line(str(comm["hash"])[:20])
    where = f"communicator {name} of {int(comm['size'])} ranks"
    missing = comm.get("missing_ranks", ())
    if silent := sorted(int(rank["rank"]) for rank in missing if _is_silent(rank)):
        return Diagnosis(Kind.FROZEN, silent, f"{named(silent)} of {where} did not answer RAS.")
    if missing:  # It may have left too early, or have given up on this rank.
        left = named([int(rank["rank"]) for rank in missing])
        text = f"the cause is unknown: {left} had already freed {where}."
        return Diagnosis(Kind.UNKNOWN, [], text)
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
    if failed := [int(rank["rank"]) for rank in ranks if _has_error(rank)]:
        return Diagnosis(
            Kind.NETWORK_ERROR, [], f"NCCL has an error on {named(failed)} of {where}."
        )
    return None


def has_endless_work(*, all_have_finished: bool) -> bool:
    """Whether this process has started a collective that can never end: a member has gone, or has
    started fewer and is to start no more. Can block for ever."""
    for comm in communicators() or ():
        with contextlib.suppress(ValueError, KeyError, TypeError):
            has_error = any(map(_has_error, _own_ranks(comm)))
            is_ahead = all_have_finished and _ranks_behind(comm)
            if has_error or comm.get("missing_ranks") or is_ahead:
                return True
    return False


def names_with_unmatched_work(listed: Listing) -> set[str]:
    """Of those on which this process has started a collective that some member has not."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return {comm["name"] for comm in listed if "name" in comm and _ranks_behind(comm)}
    return set()


def late_ranks(listed: Listing, name: str) -> list[int]:
    """The members of that communicator whose teardown has not begun."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        ranks = [rank for comm in listed if comm.get("name") == name for rank in comm["ranks"]]
        return [int(rank["rank"]) for rank in ranks if not _is_closing(rank)]
    return []


def _is_closing(rank: dict[str, Any]) -> bool:
    return bool(rank["status"]["finalize_called"] or rank["status"]["destroy_flag"])


def endless_wait(listed: Listing, names: Collection[str]) -> Cause | None:
    """Why the graceful wait of a communicator with one of these names cannot end.

    Nothing proves that while a member is late, since those on other hosts may have left in good
    order. NCCL counts no captured collective, and wants all members to capture the same ones.
    """
    for comm in listed:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if comm.get("name") not in names or not all(map(_is_closing, comm["ranks"])):
                continue
            gone = [rank for rank in comm.get("missing_ranks", ()) if _has_gone(comm, rank)]
            gone += [rank for rank in comm["ranks"] if rank["status"]["abort_flag"]]
            if ranks := [int(rank["rank"]) for rank in gone]:
                return Cause(Reason.PEER_MISSING, f"{named(ranks)} left {comm['name']!r}")
            if ranks := _ranks_behind(comm):
                text = f"{named(ranks)} finished without joining a collective on {comm['name']!r}"
                return Cause(Reason.PEER_MISSING, text)
    return None


def diagnose(listed: Listing | None) -> Diagnosis:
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
    # One may only follow from another.
    if any(other.culprits != found[0].culprits for other in found):
        return Diagnosis(Kind.UNKNOWN, [], " ".join(one.summary for one in found[:3]))
    return found[0]
