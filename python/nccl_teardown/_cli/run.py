"""nccl-teardown run: `python SCRIPT` or `python -m MODULE`, under the guard."""

from __future__ import annotations

import argparse
import builtins
import contextlib
import dataclasses
import functools
import importlib.machinery
import os
import pkgutil
import runpy
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from .._job import options, runner
from .._job.options import KINDS, PREFIX, VARIABLES, Mode, Options

DEFAULTS = Options(on_peer_failure="exit")
_SWITCHES = [name for name, kind in KINDS.items() if kind is options.FLAG]
OPTIONS = {
    "teardown_timeout": "seconds for the teardown itself",
    "peer_timeout": "seconds for late ranks and slow work",
    "on_peer_failure": "'exit' once blocked, or 'report' when the script ends",
    "preempt_timeout": "seconds for saves after SIGTERM",
    "hang_warning": "seconds until a hang is logged, or 'off'",
    "hang_timeout": "seconds until a hang ends the job",
    "exit_timeout": "seconds that the interpreter gets after a failure",
    "stuck_exit_code": "exit code of finished work whose teardown was stuck",
    "report_dir": "folder for each rank's report, as rank-N.json",
    "wake_proxies": "end the poll of NCCL's proxy threads early, to free faster (default)",
    "keep_watchdog": "leave torch's NCCL watchdog as it is",
    "preempt_signals": "signals that mean preemption",
    "termination_log": "file for the cause of a failure",
}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _flags(name: str) -> list[str]:
    """DeepSpeed and accelerate spell theirs with underscores, so people do."""
    return [_flag(name), f"--{name}"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nccl-teardown run",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS...]",
        description="Runs a script as python does, and ends the job well.",
        epilog=f"Each option is also a variable, such as {PREFIX}PEER_TIMEOUT. The flag wins. "
        "A time is a number of seconds, or such as 30s, 10m or 1h30m.",
        allow_abbrev=False,
    )
    for name, summary in OPTIONS.items():
        (usual, other), default = _flags(name), getattr(DEFAULTS, name)
        how: dict[str, Any] = {"action": "store_const", "const": "1"}
        if name not in _SWITCHES:
            shown = ",".join(s.name for s in default) if isinstance(default, tuple) else default
            how, summary = {"metavar": "VALUE"}, f"{summary} (default: {shown})"
        parser.add_argument(usual, help=summary, **how)
        parser.add_argument(other, help=argparse.SUPPRESS, **how)
        if default is True:
            usual, other = _flags(f"no_{name}")
            how = {"action": "store_const", "const": "0", "dest": name}
            parser.add_argument(usual, help="turn that off", **how)
            parser.add_argument(other, help=argparse.SUPPRESS, **how)
    return parser


def split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Our options, and then everything from the script on, which is left exactly as it is."""
    takes_value = {flag for name in OPTIONS if name not in _SWITCHES for flag in _flags(name)}
    index = 0
    while index < len(arguments) and arguments[index].startswith("-"):
        if arguments[index] == "--":
            return arguments[:index], arguments[index + 1 :]
        if arguments[index] == "-m":
            break
        index += 2 if arguments[index] in takes_value else 1
    return arguments[:index], arguments[index:]


def options_from(flags: Mapping[str, str | None], environment: Mapping[str, str]) -> Options:
    """Raises ValueError, naming the flag or the variable. With NCCL_TEARDOWN set, the variables may
    be a whole fleet's, and a wrong one costs only a warning."""
    given = {n: KINDS[n].read(_flag(n), text) for n, text in flags.items() if text is not None}
    mode = options.mode()
    wanted = {k: v for k, v in environment.items() if VARIABLES.get(k) not in given}
    values, errors, remarks = options.read_variables({} if mode is Mode.OFF else wanted)
    if errors and mode is Mode.UNSET:
        raise ValueError(errors[0])
    options.warn_once(*errors, *remarks)
    return dataclasses.replace(DEFAULTS, **values | given, given=frozenset(given))


def _working_directory() -> str:
    """Empty if it has been deleted."""
    with contextlib.suppress(FileNotFoundError):
        return os.getcwd()
    return ""


def _become_main(argv: list[str], first_path: str) -> dict[str, Any]:
    module = ModuleType("__main__")
    module.__dict__.update(__builtins__=builtins)
    if sys.version_info < (3, 14):
        module.__dict__.update(__annotations__={})
    ours = sys.modules["__nccl_teardown_main__"] = sys.modules["__main__"]  # It is still running.
    sys.modules["__main__"] = module
    sys.argv = argv
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        has_own = ours.__spec__ is None or _working_directory()  # As `python -m` then adds none.
        sys.path[: bool(has_own)] = filter(None, [first_path])
    return module.__dict__


def _run_module(name: str, arguments: list[str]) -> None:
    _become_main(["-m", *arguments], _working_directory())
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]


def _run_script(script: str, arguments: list[str]) -> None:
    path = os.path.join(_working_directory(), script)
    if pkgutil.get_importer(path) is not None:  # A folder or a zip file.
        _become_main([script, *arguments], path)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        return
    names = _become_main([script, *arguments], os.path.dirname(os.path.realpath(path)))
    loader: Any = importlib.machinery.SourceFileLoader("__main__", path)
    code: Any
    if path.endswith(".pyc"):
        code = (loader := importlib.machinery.SourcelessFileLoader("__main__", path)).get_code(
            "__main__"
        )
    else:
        code = compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)
    names.update(__file__=path, __cached__=None, __loader__=loader)
    exec(code, names)


def main(arguments: list[str], from_launcher: Sequence[str] = ()) -> int:
    """`from_launcher` are arguments that the launcher meant to come first among the script's."""
    parser = _parser()
    ours, program = split(arguments)
    flags = vars(parser.parse_args(ours))
    if program in ([], ["-m"]):
        parser.error("name a script, or -m and a module")
    if program[0] != "-m" and not os.access(program[0], os.R_OK):
        parser.error(f"cannot open {program[0]!r}")
    try:
        settings = options_from(flags, os.environ)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    if program[0] == "-m":
        runner.run(
            functools.partial(_run_module, program[1], [*from_launcher, *program[2:]]), settings
        )
    else:
        runner.run(
            functools.partial(_run_script, program[0], [*from_launcher, *program[1:]]), settings
        )
    return 0
