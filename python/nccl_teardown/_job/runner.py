"""Guards a whole process, and the ranks that it starts through multiprocessing."""

from __future__ import annotations

import multiprocessing.process
import multiprocessing.spawn
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any

from .._base import timing
from .._base.patching import Function, Patches
from .._errors import exit_code
from . import attachment
from .job import Job
from .lifetime import Lifetime
from .options import Options
from .process import current
from .report_file import ReportFile


@dataclass(frozen=True)
class Settings:
    options: Options
    exit_timeout: float = timing.EXIT_TIMEOUT
    stuck_exit_code: int = 0
    report_dir: Path | None = None


def run(main: Callable[[], object], settings: Settings) -> None:
    """Runs `main` as the process's whole program. Raises what it raised, already printed."""
    _prepare(settings)
    current().aftermath.is_launched = True
    job = _job(settings, _show, mark_start=True)
    job.open()
    lifetime = _lifetime(job, settings)
    try:
        main()
    except BaseException as raised:
        error = raised
    else:
        lifetime.main_ended(None, 0)
        return
    # Outside the `except`, as in the interpreter, where an excepthook sees no exception in hand.
    if job.is_open and not isinstance(error, SystemExit):
        if (chosen := _show(None, error)) is not None:
            chosen.__context__, error = error, chosen
        job.show_with(lambda rank, error: None)
        sys.excepthook = lambda *_: None
    lifetime.main_ended(error, exit_code(error))
    raise error


def _job(
    settings: Settings, show: Callable[[int | None, BaseException], object], *, mark_start: bool
) -> Job:
    """A child of multiprocessing leaves its mark only once it has a world, since RANK is
    inherited."""
    file = ReportFile(settings.report_dir)
    if mark_start:
        file.mark_start()
    return Job(
        current(),
        settings.options,
        owns_process=True,
        show=show,
        on_end=file.finish,
        on_world=file.note_world,
        on_exit_code=file.note_exit_code,
    )


def _lifetime(job: Job, settings: Settings) -> Lifetime:
    return Lifetime(job, exit_timeout=settings.exit_timeout, stuck_code=settings.stuck_exit_code)


def _show(rank: int | None, error: BaseException) -> SystemExit | None:
    """Prints what the interpreter would, without the runner's own frames. Returns the exit that
    the program's excepthook asked for, if it did."""
    traceback = _without_our_frames(error)
    try:
        sys.excepthook(type(error), error, traceback)
    except SystemExit as chosen:
        return chosen
    except BaseException as broken:
        print("Error in sys.excepthook:", file=sys.stderr)
        sys.__excepthook__(type(broken), broken, _without_our_frames(broken))
        print("\nOriginal exception was:", file=sys.stderr)
        sys.__excepthook__(type(error), error, traceback)
    return None


def _without_our_frames(error: BaseException) -> TracebackType | None:
    traceback = error.__traceback__
    while traceback is not None and _is_ours(traceback.tb_frame.f_globals):
        traceback = traceback.tb_next
    BaseException.with_traceback(error, traceback)
    return traceback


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
        if child.daemon:  # Data loaders, pools and checkpoint writers are no ranks.
            return original(child, *args, **kwargs)
        return _run_child(lambda: original(child, *args, **kwargs), child, settings)

    def patch_multiprocessing(patches: Patches) -> None:
        patches.wrap(multiprocessing.spawn, "get_preparation_data", preparation)
        patches.wrap(multiprocessing.process.BaseProcess, "_bootstrap", bootstrap)

    process = current()
    torch_patches = attachment.torch_patches(process)
    process.apply_patches({"multiprocessing": patch_multiprocessing, "torch": torch_patches})
    process.handover.enable(across_restarts=True)


def _run_child(bootstrap: Callable[[], int], child: Any, settings: Settings) -> int:
    """Returns the exit code. multiprocessing prints the traceback, and SIGTERM is left alone until
    there is a world."""
    process, main, had_own = current(), child.run, "run" in vars(child)
    job = _job(settings, lambda rank, error: None, mark_start=False)
    lifetimes = []

    def run() -> None:
        # The object is as it was while the child works, since that may pickle it.
        setattr(child, "run", main) if had_own else delattr(child, "run")
        job.open(sigterm_needs_world=True)
        lifetimes.append(_lifetime(job, settings))
        try:
            main()
        except BaseException as error:
            lifetimes[0].main_ended(error, exit_code(error))
            raise
        lifetimes[0].main_ended(None, 0)

    child.run = run
    code = bootstrap()  # It returns once the child's threads have ended.
    if not (lifetimes and process.is_forked and process.is_current()):
        return code  # A spawned child goes on to atexit.
    lifetimes[0].finish()
    process.aftermath.before_exit()
    return code or process.exit.code_in_place_of_0()
