"""Learns how the program has ended, where it is not we who called it.

Python keeps an uncaught exception, but no SystemExit. It does read that one's `code`, with no frame
of the program's left, so for the time that attribute is a property of ours.
"""

from __future__ import annotations

import ctypes
import gc
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from .. import _core
from . import interpreter
from .patching import Function, Patches


def _set_code_attribute(descriptor: object) -> None:
    (attributes,) = gc.get_referents(vars(SystemExit))
    attributes["code"] = descriptor
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))


def _is_top(frame: FrameType | None) -> bool:
    """Whether it is the interpreter, or multiprocessing in its child, that has the error."""
    if threading.current_thread() is not threading.main_thread():
        return False
    return frame is None or frame.f_globals.get("__name__") == "multiprocessing.process"


def watch(ended: Callable[[BaseException | None], object]) -> None:
    """Calls `ended(error)` on the main thread, before Python waits for the other threads."""
    seen: list[BaseException | None] = []
    original, patches = vars(SystemExit)["code"], Patches()

    def code(error: SystemExit) -> object:
        if _is_top(sys._getframe().f_back):
            seen[:] = [error]
        return original.__get__(error)

    def print_exc(printer: Function, *args: Any, **kwargs: Any) -> Any:
        if _is_top(sys._getframe(2)):
            seen[:] = [sys.exc_info()[1]]
        return printer(*args, **kwargs)

    def main_thread_ended(_: int | None) -> None:
        _set_code_attribute(original)
        patches.undo()
        ended(seen.pop() if seen else interpreter.uncaught())

    _core.make_exit_raise_instances()
    _set_code_attribute(property(code, original.__set__, original.__delete__))
    if interpreter.is_multiprocessing_child():
        patches.wrap(traceback, "print_exc", print_exc)
    interpreter.when_main_thread_ends(main_thread_ended)
