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

from .._base import timing
from .._base.patching import Function, Patches
from .._errors import describe, exit_code
from .._report import Report, log
from . import attachment
from .job import Job
from .lifetime import Lifetime
from .options import Options
from .process import current


@dataclass(frozen=True)
class Settings:
    options: Options
    exit_timeout: float = timing.EXIT_TIMEOUT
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
    _prepare(settings)
    job = Job(
        current(), settings.options, owns_process=True, show=_show, on_end=settings.write_report
    )
    job.open()
    lifetime = _lifetime(job, settings)
    try:
        main()
    except BaseException as error:
        shown = job.is_open and not isinstance(error, SystemExit)
        lifetime.main_ended(error, exit_code(error))
        if shown:
            sys.excepthook = lambda *_: None
        raise
    lifetime.main_ended(None, 0)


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


def _prepare(settings: Settings) -> None:
    """Harmless in the child of a fork server, which has inherited all this."""

    def preparation(original: Function, name: str) -> dict[str, Any]:
        return {**original(name), "nccl_teardown": _PrepareChild(settings)}

    def bootstrap(original: Function, child: Any, *args: Any, **kwargs: Any) -> Any:
        if not child.daemon:  # Data loaders, pools and checkpoint writers are no ranks.
            main = child.run
            child.run = lambda: _run_child(main, settings)
        return original(child, *args, **kwargs)

    def patch_multiprocessing(patches: Patches) -> None:
        patches.wrap(multiprocessing.spawn, "get_preparation_data", preparation)
        patches.wrap(multiprocessing.process.BaseProcess, "_bootstrap", bootstrap)

    process = current()
    torch_patches = attachment.torch_patches(process)
    process.apply_patches({"multiprocessing": patch_multiprocessing, "torch": torch_patches})
    process.handover.enable(across_restarts=True)


def _run_child(main: Callable[[], object], settings: Settings) -> None:
    """multiprocessing prints the traceback, and SIGTERM is left alone until there is a world."""
    job = Job(
        current(),
        settings.options,
        owns_process=True,
        show=lambda rank, error: None,
        on_end=settings.write_report,
    )
    job.open(sigterm_needs_world=True)
    lifetime = _lifetime(job, settings)
    try:
        main()
    except BaseException as error:
        lifetime.main_ended(error, exit_code(error))
        if exit_code(error) != 0:
            raise
    else:
        lifetime.main_ended(None, 0)
    if job.process.is_current() and (code := job.process.exit.code_in_place_of_0()):
        sys.exit(code)
