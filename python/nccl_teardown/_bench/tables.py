"""Results as tables."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rich.table import Table
from rich.text import Text

from .._errors import one_line

Results = dict[str, Any]


def evidence(results: Results) -> str:
    found = results["environment"]
    device = "simulated device" if found["simulated"] else "GPU"
    versions = f"NCCL {found['nccl']['version']}, torch {found['torch']['version']}"
    return one_line(f"{device}, {versions}, {results.get('layout', {}).get('ranks', 2)} ranks")


def _table(title: str, columns: str, rows: list[list[object]], limit: int = 120) -> Iterator[Table]:
    if rows:
        table = Table(*columns.split(","), title=Text(title))
        for row in rows:
            table.add_row(*(Text(one_line(str(cell), limit)) for cell in row))
        yield table


def _case(row: Results) -> list[object]:
    return [row["stack"], row["scenario"], row["count"], row["contender"]]


def outcome(row: Results) -> str:
    if row["status"] == "hang":
        return f"hang (cut off at {row['cut_off']:.0f} s)"
    if row["status"] == "error":
        return f"error: {_last_line(row['error'])}"
    return f"{row['median']:.3f}" + ("" if row["status"] == "ok" else f" ({row['status']})")


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:200]


def _latency_row(row: Results) -> list[object]:
    if "median" not in row:
        return [*_case(row), outcome(row)]
    remake = f"{row['remake_seconds']:.2f}" if "remake_seconds" in row else ""
    if any("remake_error" in trial for trial in row["trials"]):
        remake = "failed"
    memory = ""
    if "taken_bytes" in row:
        memory = f"{row['returned_bytes'] / 2**20:.0f} of {row['taken_bytes'] / 2**20:.0f}"
    phases = " ".join(f"{name} {1000 * seconds:.0f}" for name, seconds in row["phases"].items())
    spread = f"{row['min']:.3f}-{row['max']:.3f}"
    return [*_case(row), outcome(row), spread, len(row["trials"]), remake, memory, phases]


def _scale_rows(results: Results) -> Iterator[list[object]]:
    for row in results["scale"]:
        for ending, found in row.get("endings", {"unguarded": row}).items():
            if "error" in found:
                yield [row["ranks"], ending, _last_line(found["error"])]
                continue
            counts = [
                f"{found['requests_mean']:.1f}",
                found["requests_max"],
                found["connections_max"],
            ]
            times = [f"{found['seconds']:.3f}", f"{found['server_cpu_seconds']:.3f}"]
            yield [
                row["ranks"],
                ending,
                *(counts if ending in ("guard", "runner", "unguarded") else [""] * 3),
                *times,
            ]
    if estimate := results.get("scale_estimate"):  # A stored file may have one.
        yield [
            f"{estimate['ranks']} (estimate)",
            "the largest guard's, in proportion",
            *[""] * 4,
            f"{estimate['server_cpu_seconds']:.3f}",
        ]


def _figures(results: Results) -> dict[str, float]:
    """All that is one number with a name."""
    figures = dict(results["overhead"])
    figures |= {f"recovery_{name}": value for name, value in results.get("recovery", {}).items()}
    for row in results.get("release", ()):
        figures |= {f"{row['groups']}_groups_{k}": v for k, v in row.items() if k != "groups"}
    for row in results.get("exit", ()):
        figures |= {f"exit_{row['peer']}_{name}": row[name] for name in ("plain_s", "ours_s")}
    return figures


def _value(ratio: Results) -> str:
    if ratio["value"] is None:
        return "the rival hangs" if ratio.get("rival_hangs", ratio.get("met")) else "no result"
    return f"{ratio['value']:.2f}"


def of(results: Results) -> Iterator[Table]:
    label = evidence(results)
    yield from _table(
        f"Teardown latency of the slowest rank ({label})",
        "stack,scenario,count,contender,median s,range s,trials,remake s,MiB returned,phases ms",
        [_latency_row(row) for row in results["latency"]],
    )
    figures: list[list[object]] = [
        [name, f"{value:.4f}"] for name, value in _figures(results).items()
    ]
    yield from _table(f"Other figures ({label})", "figure,value", figures)
    yield from _table(
        "Endings on a real TCPStore (threads play the ranks, or one thread replays them)",
        "ranks,ending,requests per rank,at most,new connections,to the verdict s,server CPU s",
        list(_scale_rows(results)),
    )
    ratios: list[list[object]] = [[ratio["name"], _value(ratio)] for ratio in results["ratios"]]
    yield from _table(f"Ratios within this run ({label})", "figure,value", ratios)
    yield from _table("Warnings", "warning", [[text] for text in _warnings(results)], limit=4000)


def _warnings(results: Results) -> list[str]:
    cut_short = [] if results.get("complete", True) else ["the run did not finish all its cases"]
    return [*results.get("warnings", ()), *cut_short]


def _comparable(results: Results) -> dict[str, tuple[str, float | None]]:
    """By name: what to show, and the number if there is one."""
    found: dict[str, tuple[str, float | None]] = {}
    for row in results["latency"]:
        name = ", ".join(map(str, _case(row)))
        found[name] = outcome(row), row["median"] if row["status"] == "ok" else None
        if "remake_seconds" in row:
            found[f"{name}: remake"] = f"{row['remake_seconds']:.3f}", row["remake_seconds"]
    figures = _figures(results)
    for row in results["scale"]:
        for ending, one in row.get("endings", {"unguarded": row}).items():
            if "error" not in one:
                figures[f"{row['ranks']} ranks, {ending}: server CPU s"] = one["server_cpu_seconds"]
    found |= {name: (f"{value:.3f}", value) for name, value in figures.items()}
    return found | {ratio["name"]: (_value(ratio), ratio["value"]) for ratio in results["ratios"]}


def compared(first: Results, second: Results) -> Iterator[Table]:
    machines = [
        [
            name,
            evidence(r),
            r["environment"].get("cpu", "?"),
            r["environment"]["cores"],
            len(_warnings(r)),
        ]
        for name, r in (("A", first), ("B", second))
    ]
    yield from _table("The two runs", "run,evidence,CPU,cores,warnings", machines)
    a, b, rows = _comparable(first), _comparable(second), list[list[object]]()
    for name in a | b:
        (before, x), (after, y) = (side.get(name, ("not measured", None)) for side in (a, b))
        rows.append([name, before, after, f"{y / x:.2f}" if x and y else ""])
    yield from _table(
        "Only the ratios within a run carry over between machines", "figure,A,B,B / A", rows
    )
