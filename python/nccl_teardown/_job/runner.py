"""Guards a whole process, and the ranks that it starts through multiprocessing."""

from __future__ import annotations

import json
import logging
import multiprocessing.process
import multiprocessing.spawn
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import _exit
from .._errors import describe, exit_code
from .._groups import reinit
from .._groups import torch_internals as internals
from .._patching import Function, Patches
from .._report import Report, log
from . import attachment
from .job import Job
from .lifetime import EXIT_TIMEOUT, Lifetime
from .options import Options


@dataclass(frozen=True)
class Settings:
    options: Options
    exit_timeout: float = EXIT_TIMEOUT
    stuck_exit_code: int = 0
    report_dir: Path | None = None

    def write_report(self, report: Report, error: BaseException | None) -> None:
        if self.report_dir is None or report.rank is None:
            return
        path = self.report_dir / f"rank-{report.rank}.json"
        partial = path.with_suffix(f".{os.getpid()}.part")
        try:
            data = report.to_dict() | {"error": None if error is None else describe(error)}
            partial.write_text(json.dumps(data, indent=2) + "\n")
            partial.replace(path)
        except OSError as problem:
            log(logging.ERROR, report.rank, f"cannot write the report: {problem}")


def run(main: Callable[[], object], settings: Settings) -> None:
    """Runs `main` as the process's whole program. Raises what it raised, already printed."""
    _exit.watch()  # First, so that its handler runs after the teardown's.
    _prepare(settings)
    job = Job(settings.options, owns_process=True, show=_show, on_end=settings.write_report)
    lifetime = _lifetime(job, settings)
    try:
        main()
    except BaseException as error:
        _exit.own(exit_code(error))
        shown = job.is_open and not isinstance(error, SystemExit)
        lifetime.main_ended(error)
        if shown:
            sys.excepthook = lambda *_: None
        raise
    _exit.own(0)
    lifetime.main_ended(None)


def _lifetime(job: Job, settings: Settings) -> Lifetime:
    return Lifetime(job, exit_timeout=settings.exit_timeout, stuck_code=settings.stuck_exit_code)


def _show(rank: int | None, error: BaseException) -> None:
    """Prints what the interpreter would, without the runner's own frames."""
    traceback = error.__traceback__
    while traceback is not None and _is_ours(traceback.tb_frame.f_globals):
        traceback = traceback.tb_next
    sys.excepthook(type(error), error.with_traceback(traceback), traceback)


def _is_ours(names: dict[str, Any]) -> bool:
    return str(names.get("__name__")).startswith("nccl_teardown.")


class _PrepareChild:
    """Travels first to a spawned child, so torch is patched before the script is imported there."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def __reduce__(self) -> tuple[Any, ...]:
        return _prepare, (self._settings,)


_patches: Patches | None = None


def _prepare(settings: Settings) -> None:
    global _patches
    if _patches is not None:  # The child of a fork server has inherited all this.
        return
    _patches = Patches()

    def preparation(original: Function, name: str) -> dict[str, Any]:
        return {**original(name), "nccl_teardown": _PrepareChild(settings)}

    def bootstrap(original: Function, process: Any, *args: Any, **kwargs: Any) -> Any:
        if not process.daemon:  # Data loaders, pools and checkpoint writers are no ranks.
            main = process.run
            process.run = lambda: _run_child(main, settings)
        return original(process, *args, **kwargs)

    _patches.wrap(multiprocessing.spawn, "get_preparation_data", preparation)
    _patches.wrap(multiprocessing.process.BaseProcess, "_bootstrap", bootstrap)
    _patches.when_imported(internals.C10D, lambda _: reinit.enable(across_restarts=True))
    attachment.patch()


def _run_child(main: Callable[[], object], settings: Settings) -> None:
    """multiprocessing prints the traceback, and SIGTERM is left alone until there is a world."""
    job = Job(
        settings.options,
        owns_process=True,
        wait_for_world=True,
        show=lambda rank, error: None,
        on_end=settings.write_report,
    )
    lifetime = _lifetime(job, settings)
    try:
        main()
    except BaseException as error:
        lifetime.main_ended(error)
        if exit_code(error) != 0:
            raise
    else:
        lifetime.main_ended(None)
    if lifetime.failure_code:
        sys.exit(lifetime.failure_code)
