"""Results as tables."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rich.table import Table


def evidence(results: dict[str, Any]) -> str:
    found = results["environment"]
    device = "simulated device" if found["simulated"] else "GPU"
    return f"{device}, NCCL {found['nccl']['version']}, torch {found['torch']['version']}"


def _table(title: str, columns: str, rows: list[list[object]]) -> Iterator[Table]:
    if rows:
        table = Table(*columns.split(","), title=title)
        for row in rows:
            table.add_row(*map(str, row))
        yield table


def _latency_row(row: dict[str, Any]) -> list[object]:
    case = [row["stack"], row["scenario"], row["count"], row["contender"]]
    if row["status"] == "hang":
        return [*case, f"hang (cut off at {row['cut_off']:.0f} s)", "", "", ""]
    if row["status"] == "error":
        return [*case, "error", "", "", row["error"].strip().splitlines()[-1][:80]]
    median = f"{row['median']:.3f}" + ("" if row["status"] == "ok" else f" ({row['status']})")
    phases = " ".join(f"{name} {1000 * seconds:.0f}" for name, seconds in row["phases"].items())
    return [*case, median, f"{row['min']:.3f}-{row['max']:.3f}", len(row["trials"]), phases]


def _value(ratio: dict[str, Any]) -> str:
    if ratio["value"] is None:
        return "the rival hangs" if ratio["met"] else "no result"
    return f"{ratio['value']:.2f}"


def of(results: dict[str, Any]) -> Iterator[Table]:
    label = evidence(results)
    yield from _table(
        f"Teardown latency of the slowest rank ({label})",
        "stack,scenario,count,contender,median s,range s,trials,phases ms",
        [_latency_row(row) for row in results["latency"]],
    )
    figures = [[name, f"{value:.4f}"] for name, value in results["overhead"].items()]
    yield from _table(f"Overhead ({label})", "figure,value", figures)
    scale = [
        [f"{value:.2f}" if isinstance(value, float) else value for value in row.values()]
        for row in results["scale"]
    ]
    if estimate := results.get("scale_estimate"):
        server = f"{estimate['server_cpu_seconds']:.2f}"
        scale.append([f"{estimate['ranks']} (estimate)", "", "", "", "", server])
    yield from _table(
        "Agreement on a real TCPStore (ranks simulated by threads)",
        "ranks,requests per rank,at most,connections,wall s,server CPU s",
        scale,
    )
    ratios = [
        [
            ratio["name"],
            _value(ratio),
            ratio["target"],
            "yes" if ratio["met"] else "NO",
        ]
        for ratio in results["ratios"]
    ]
    yield from _table(f"Targets ({label})", "figure,value,target,met", ratios)
