"""Results as pictures."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .cases import RAW_STACKS
from .tables import evidence

_OURS, _OTHERS, _HANG = "#1f6fb2", "#8a8f98", "#c0392b"


def _bars(rows: list[dict[str, Any]], title: str) -> Figure:
    scenarios = list(dict.fromkeys(row["scenario"] for row in rows))
    names = list(dict.fromkeys(row["contender"] for row in rows))
    longest = max(row.get("max", 0.1) for row in rows)
    figure = Figure(figsize=(2 + 3.2 * len(scenarios), 3.4), layout="constrained")
    panels = figure.subplots(1, len(scenarios), sharey=True, squeeze=False)[0]
    for axes, scenario in zip(panels, scenarios, strict=True):
        for row in (row for row in rows if row["scenario"] == scenario):
            place = names.index(row["contender"])
            if "median" not in row:
                axes.text(0.02 * longest, place, row["status"], color=_HANG, va="center")
                continue
            spread = [[row["median"] - row["min"]], [row["max"] - row["median"]]]
            colour = _OURS if row["contender"].startswith("ours") else _OTHERS
            axes.barh(place, row["median"], xerr=spread, color=colour)
            text = f"{row['median']:.2f}" + ("" if row["status"] == "ok" else f", {row['status']}")
            axes.text(row["max"] + 0.02 * longest, place, text, va="center")
        axes.set(title=scenario, xlabel="seconds", xlim=(0, 1.2 * longest))
        axes.set(yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=11)
    return figure


def _lines(rows: list[dict[str, Any]], title: str) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name in dict.fromkeys(row["contender"] for row in rows):
        points = sorted((row["count"], row["median"]) for row in rows if row["contender"] == name)
        axes.plot(*zip(*points, strict=True), marker="o", label=name)
    axes.set(xscale="log", yscale="log", xlabel="communicators", ylabel="seconds")
    axes.legend()
    figure.suptitle(title, fontsize=11)
    return figure


def save(results: dict[str, Any], folder: Path) -> None:
    label = evidence(results)
    if results.get("warnings"):  # A picture is often passed on without its report.
        label += "\nThis run has warnings; see report.txt"
    for stack in dict.fromkeys(row["stack"] for row in results["latency"]):
        rows = [row for row in results["latency"] if row["stack"] == stack]
        count = min((row["count"] for row in rows), key=lambda count: abs(count - 16))
        what = f"{count} {stack} {'communicators' if stack in RAW_STACKS else 'groups'}"
        title = f"Teardown of {'the groups of Megatron' if stack == 'megatron' else what}\n{label}"
        _bars([row for row in rows if row["count"] == count], title).savefig(
            folder / f"{stack}.png"
        )
        healthy = [row for row in rows if row["scenario"] == "healthy" and "median" in row]
        if len({row["count"] for row in healthy}) > 1:
            _lines(healthy, f"Healthy, {stack}\n{label}").savefig(folder / f"{stack}-by-count.png")
