"""Imported only by multiprocessing's fork server, whose death would take a rank's loader workers.

The server then outlives a signal to the process group, and ends as usual once its clients have. Its
children hold such a signal back until they know whether they are sheltered.
"""

from __future__ import annotations

import multiprocessing.process
import os
import signal
from typing import Any

from .._base import spelling
from .._base.patching import Function, Patches
from .children import Sheltered

_SERVER = os.getpid()
_SIGNALS = {signal.Signals[f"SIG{name}"] for name in spelling.SIGNALS}
_SIGNALS = {number for number in _SIGNALS if signal.getsignal(number) == signal.SIG_DFL}
_SIGNALS -= {*signal.pthread_sigmask(signal.SIG_BLOCK, ())}
_patches = Patches()


def _mask_in_server(how: int) -> None:
    if os.getpid() == _SERVER:
        signal.pthread_sigmask(how, _SIGNALS)


def _bootstrap(original: Function, child: Any, *args: Any, **kwargs: Any) -> Any:
    _patches.undo()
    for number in _SIGNALS:
        if signal.getsignal(number) is _stay:  # Importing the script may have set another.
            signal.signal(number, signal.SIG_DFL)
    held = child._target.signals if isinstance(child._target, Sheltered) else set()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS - held)
    return original(child, *args, **kwargs)


def _stay(*_: object) -> None:
    """Unlike SIG_IGN, this is not passed on to a program that the server starts."""


for _number in _SIGNALS:
    signal.signal(_number, _stay)
os.register_at_fork(
    before=lambda: _mask_in_server(signal.SIG_BLOCK),
    after_in_parent=lambda: _mask_in_server(signal.SIG_UNBLOCK),
)
_patches.wrap(multiprocessing.process.BaseProcess, "_bootstrap", _bootstrap)
