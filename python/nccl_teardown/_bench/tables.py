"""Results as tables. Each title says what its figures rest on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.table import Table
from rich.text import Text

from .._errors import one_line

Results = dict[str, Any]
Row = dict[str, Any]
Cells = list[object]

_MIB = 2**20
_NARROWEST = 60  # A title wraps at its table's width.


def device(results: Results) -> str:
    if results.get("has_no_device"):
        return "no device"
    return "simulated device" if results["environment"]["simulated"] else "GPU"


def evidence(results: Results) -> str:
    found = results["environment"]
    torch = f"torch {found['torch']['version']}"
    if results.get("has_no_device"):
        return one_line(f"no device, made-up ranks, {torch}")
    ranks = f"{results['layout']['ranks']} ranks"
    return one_line(f"{device(results)}, NCCL {found['nccl']['version']}, {torch}, {ranks}")


def table(
    title: str, columns: Sequence[str], rows: Iterable[Cells], limit: int = 120
) -> Iterator[Table]:
    """The table, unless it has no rows. Text from a file is never taken for markup."""
    made = Table(*columns, title=Text(title), min_width=_NARROWEST)
    for row in rows:
        made.add_row(*(Text(one_line(str(cell), limit)) for cell in row))
    if made.rows:
        yield made


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:200]


def outcome(row: Row) -> str:
    """Of a row of the latency suite or the leaks suite."""
    if row["status"] == "hang":
        return f"hang (cut off at {row['cut_off']:.0f} s)"
    if row["status"] == "error":
        return f"error: {_last_line(row['error'])}"
    if "median" not in row:
        return str(row["status"])
    return f"{row['median']:.3f}" + ("" if row["status"] == "ok" else f" ({row['status']})")


def _case_columns(results: Results, rows: list[Row]) -> list[str]:
    """The axes that were not swept are left out."""
    columns = ["stack", "scenario", "count"]
    if any(row["ranks"] != results["layout"]["ranks"] for row in rows):
        columns.append("ranks")
    if any(row["depth"] for row in rows):
        columns.append("depth")
    return [*columns, "contender"]


def _latency_cells(row: Row) -> Cells:
    if "median" not in row:
        return [outcome(row)]
    remake = f"{row['remake_seconds']:.2f}" if "remake_seconds" in row else ""
    if any("remake_error" in trial for trial in row["trials"]):
        remake = "failed"
    memory = ""
    if "taken_bytes" in row:
        memory = f"{row['returned_bytes'] / _MIB:.0f} of {row['taken_bytes'] / _MIB:.0f}"
    phases = " ".join(f"{name} {1000 * seconds:.0f}" for name, seconds in row["phases"].items())
    spread = f"{row['min']:.3f}-{row['max']:.3f}"
    return [outcome(row), spread, len(row["trials"]), remake, memory, phases]


def _latency(results: Results) -> Iterator[Table]:
    case = _case_columns(results, results["latency"])
    return table(
        f"Teardown latency of the slowest rank ({evidence(results)})",
        [*case, "median s", "range s", "trials", "remake s", "MiB returned", "phases ms"],
        ([row[name] for name in case] + _latency_cells(row) for row in results["latency"]),
    )


def _timers(results: Results) -> Iterator[Table]:
    case = _case_columns(results, results["latency"])
    rows = []
    for row in results["latency"]:
        for timer, found in row.get("timers", {}).items():
            seconds = (found[name] for name in ("max", "mean", "deviation", "between_ranks"))
            cells = [row[name] for name in case] + [timer]
            cells += [f"{1000 * value:.2f}" for value in seconds]
            rows.append([*cells, found["slowest_rank"], found["samples"]])
    return table(
        f"Each call in ms, over all ranks and trials ({evidence(results)})",
        [*case, "timer", "max", "mean", "deviation", "between\nranks", "slowest\nrank", "samples"],
        rows,
    )


def _leak_cells(row: Row) -> Cells:
    if "growth" not in row:
        return [outcome(row)]
    cells: Cells = [row["cycles"]]
    for name, growth in row["growth"].items():
        unit = _MIB if name.endswith("_bytes") else 1
        cells.append(f"{growth['per_cycle'] / unit:.2f} ({growth['first'] / unit:.0f})")
    return cells


def _leaks(results: Results) -> Iterator[Table]:
    case = _case_columns(results, results["leaks"])
    return table(
        f"Growth in each later cycle, and in brackets in the first ({evidence(results)})",
        [*case, "cycles", "device MiB", "host MiB", "descriptors", "threads"],
        ([row[name] for name in case] + _leak_cells(row) for row in results["leaks"]),
    )


def figures(results: Results) -> dict[str, float]:
    """All that is one number with a name."""
    parts = [("", results["overhead"]), ("recovery_", results["recovery"])]
    parts += [(f"{row['groups']}_groups_", row) for row in results["release"]]
    parts += [(f"exit_{row['peer']}_", row) for row in results["exit"]]
    return {
        prefix + name: value
        for prefix, part in parts
        for name, value in part.items()
        if name not in ("groups", "peer", "trials")
    }


def _scale_rows(results: Results) -> Iterator[Cells]:
    for row in results["scale"]:
        for ending, found in row["endings"].items():
            if "error" in found:
                yield [row["ranks"], ending, _last_line(found["error"])]
                continue
            counts = ["", "", ""]
            if ending in ("guard", "runner", "unguarded"):
                mean = f"{found['requests_mean']:.1f}"
                counts = [mean, found["requests_max"], found["connections_max"]]
            times = [f"{found['seconds']:.3f}", f"{found['server_cpu_seconds']:.3f}"]
            yield [row["ranks"], ending, *counts, *times]
    if estimate := results.get("scale_estimate"):  # The earliest released files have one.
        label = [f"{estimate['ranks']} (estimate)", "the largest guard's, in proportion"]
        yield [*label, "", "", "", "", f"{estimate['server_cpu_seconds']:.3f}"]


def _scale(results: Results) -> Iterator[Table]:
    requests = ["requests per rank", "at most", "new connections"]
    return table(
        "Endings on a real TCPStore (threads play the ranks, or one thread replays them)",
        ["ranks", "ending", *requests, "to the verdict s", "server CPU s"],
        _scale_rows(results),
    )


def ratio_text(ratio: Row) -> str:
    if ratio["value"] is None:
        return "the rival hangs" if ratio["rival_hangs"] else "no result"
    return f"{ratio['value']:.2f}"


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.2f} us" if seconds < 1e-3 else f"{seconds * 1e3:.0f} ms"


def _target_cells(row: Row) -> Cells:
    goal = ""
    if row["bound"] is not None:
        goal = f"{row['bound']:g} or {'more' if row['is_speed_up'] else 'less'}"
    if row["ratio"] is None:
        return [row["name"], "", "", "no result", goal]
    digits = 4 if round(row["ratio"], 2) == row["bound"] else 2  # Or a miss would look like a hit.
    ratio = f"{row['ratio']:.{digits}f} times as {'fast' if row['is_speed_up'] else 'long'}"
    verdict = {True: "met", False: "missed", None: ""}[row["met"]]
    return [row["name"], _duration(row["ours_s"]), _duration(row["peer_s"]), ratio, goal, verdict]


def warnings(results: Results) -> list[str]:
    cut_short = [] if results["complete"] else ["the run did not finish all its cases"]
    return [*results["warnings"], *cut_short]


def of(results: Results) -> Iterator[Table]:
    label = evidence(results)
    yield from _timers(results)
    yield from _latency(results)
    yield from _leaks(results)
    yield from table(
        f"Other figures ({label})",
        ["figure", "value"],
        ([name, f"{value:.4f}"] for name, value in figures(results).items()),
    )
    yield from _scale(results)
    yield from table(
        f"Ratios within this run ({label})",
        ["figure", "value"],
        ([ratio["name"], ratio_text(ratio)] for ratio in results["ratios"]),
    )
    yield from table(
        f"Targets ({label})",
        ["what", "ours", "peer", "ours is", "target", ""],
        map(_target_cells, results["targets"]),
    )
    yield from table("Warnings", ["warning"], ([text] for text in warnings(results)), limit=4000)
