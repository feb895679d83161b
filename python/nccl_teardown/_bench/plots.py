"""Results as pictures: for each stack, bars for one setting, and lines for each swept axis."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from .cases import RAW_STACKS, is_ours
from .tables import Results, Row, evidence

_OURS = "#1f6fb2"
_OTHERS = "#8a8f98"
_HANG = "#c0392b"
_AXES = {
    "count": "communicators",
    "ranks": "ranks",
    "depth": "collectives behind the stuck one",
}


def _panels(rows: list[Row], title: str) -> tuple[Figure, dict[str, Any]]:
    """A figure, with a panel for each scenario."""
    scenarios = list(dict.fromkeys(row["scenario"] for row in rows))
    figure = Figure(figsize=(max(6.5, 2 + 3.2 * len(scenarios)), 3.8), layout="constrained")
    figure.suptitle(title, fontsize=11)
    made = figure.subplots(1, len(scenarios), sharey=True, squeeze=False)[0]
    panels = dict(zip(scenarios, made, strict=True))
    for scenario, axes in panels.items():
        axes.set_title(scenario)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _bars(rows: list[Row], title: str) -> Figure:
    figure, panels = _panels(rows, title)
    names = list(dict.fromkeys(row["contender"] for row in rows))
    longest = max(row.get("max", 0.1) for row in rows)
    for row in rows:
        axes = panels[row["scenario"]]
        place = names.index(row["contender"])
        if "median" not in row:
            axes.text(0.02 * longest, place, row["status"], color=_HANG, va="center")
            continue
        spread = [[row["median"] - row["min"]], [row["max"] - row["median"]]]
        colour = _OURS if is_ours(row["contender"]) else _OTHERS
        axes.barh(place, row["median"], xerr=spread, color=colour)
        text = f"{row['median']:.2f}" + ("" if row["status"] == "ok" else f", {row['status']}")
        axes.text(row["max"] + 0.02 * longest, place, text, va="center")
    for axes in panels.values():
        axes.set(xlabel="seconds", xlim=(0, 1.2 * longest))
        axes.set(yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.4, -0.6))
    return figure


def _lines(rows: list[Row], axis: str, title: str) -> Figure:
    figure, panels = _panels(rows, title)
    names = list(dict.fromkeys(row["contender"] for row in rows))
    values = sorted({row[axis] for row in rows})
    for scenario, axes in panels.items():
        for number, name in enumerate(names):
            own = [row for row in rows if (row["scenario"], row["contender"]) == (scenario, name)]
            if points := sorted((row[axis], row["median"]) for row in own):
                axes.plot(*zip(*points, strict=True), marker="o", color=f"C{number}", label=name)
        axes.set_xscale("symlog", base=2, linthresh=1)  # A depth can be 0.
        axes.set(xticks=values, xticklabels=values, xlabel=_AXES[axis])
        axes.set(yscale="log", ylabel="seconds")
        axes.xaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
    lines = {line.get_label(): line for axes in panels.values() for line in axes.lines}
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def _usual(rows: list[Row]) -> dict[str, int]:
    """Where each axis is held while another is swept."""
    return {
        "count": min((row["count"] for row in rows), key=lambda count: abs(count - 16)),
        "ranks": max(row["ranks"] for row in rows),
        "depth": min((row["depth"] for row in rows if row["scenario"] != "healthy"), default=0),
    }


def _held_at(rows: list[Row], values: dict[str, int]) -> list[Row]:
    """A healthy case has no depth, and a stalled one has one rank. Those match any value."""
    no_axis = {"healthy": ("depth",), "stalled": ("depth", "ranks")}
    return [
        row
        for row in rows
        if all(
            row[axis] == value or axis in no_axis.get(row["scenario"], ())
            for axis, value in values.items()
        )
    ]


def _swept(rows: list[Row], axis: str) -> list[Row]:
    """The rows that have a time, in the scenarios that have several values of `axis`."""
    timed = [row for row in rows if "median" in row]
    return [
        row
        for row in timed
        if any(other["scenario"] == row["scenario"] and other[axis] != row[axis] for other in timed)
    ]


def _title(stack: str, held: dict[str, int]) -> str:
    what = f"{stack} {'communicators' if stack in RAW_STACKS else 'groups'}"
    if stack == "megatron":
        what = "the groups of Megatron"
    elif held.get("count") == 1:
        what = f"one {what.removesuffix('s')}"
    elif "count" in held:
        what = f"{held['count']} {what}"
    if held.get("ranks", 1) > 1:
        what += f" on {held['ranks']} ranks"
    if held.get("depth"):
        what += f", at a depth of {held['depth']}"
    return f"Teardown of {what}"


def save(results: Results, folder: Path) -> None:
    label = evidence(results)
    if results["warnings"]:  # A picture is often passed on without its report.
        label += "\nThis run has warnings; see report.txt"
    for stack in dict.fromkeys(row["stack"] for row in results["latency"]):
        rows = [row for row in results["latency"] if row["stack"] == stack]
        usual = _usual(rows)
        if shown := _held_at(rows, usual):
            _bars(shown, f"{_title(stack, usual)}\n{label}").savefig(folder / f"{stack}.png")
        for axis in _AXES:
            held = {name: value for name, value in usual.items() if name != axis}
            if shown := _swept(_held_at(rows, held), axis):
                figure = _lines(shown, axis, f"{_title(stack, held)}\n{label}")
                figure.savefig(folder / f"{stack}-by-{axis}.png")
