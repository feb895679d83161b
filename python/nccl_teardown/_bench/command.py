"""`nccl-teardown bench`: prints stored results, or plans a run and hands it to a session."""

from __future__ import annotations

import argparse
import os
import sys

from .. import _core
from .._cli import launch
from . import comparison, crew, results, session, tables
from . import options as command_line
from .planning import Planner


def _show_stored(options: argparse.Namespace) -> None:
    if options.compare:
        session.show(comparison.of(*map(results.read, options.compare)))
    if options.show:
        session.show(tables.of(results.read(options.show)))


def _choose_device(options: argparse.Namespace) -> None:
    """The simulated device has to be loaded first, so this process starts again to get it."""
    simulated = options.simulated or launch.gpu_count() == 0
    if options.gpu_tests and simulated:
        raise ValueError("--gpu-tests needs a GPU")
    if simulated and not _core.simulated():
        os.execve(sys.executable, sys.orig_argv, launch.environment(simulated=True))


def main(arguments: list[str], program: str = "nccl-teardown bench") -> int:
    parser = command_line.parser_for(program)
    options = parser.parse_args(arguments)
    try:
        if options.compare or options.show:
            _show_stored(options)
            return 0
        place = crew.place_from(os.environ)
        command_line.complete(options, place)
        layout = command_line.layout_for(options, place)
        _choose_device(options)
        planner = Planner(options, layout)
        if place is None or place.rank == 0:
            results.make_folder(options.out)
    except (ValueError, RuntimeError, OSError) as error:
        parser.error(str(error))
    team = crew.Crew(layout.size) if place is None else crew.JobCrew(place)
    return session.Session(planner.plan(team), team, layout, options.out, arguments).run()
