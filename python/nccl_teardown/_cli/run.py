"""nccl-teardown run: `python SCRIPT` or `python -m MODULE`, under the guard."""

from __future__ import annotations

import argparse
import builtins
import functools
import importlib.machinery
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from .._base import arguments as checks
from .._base import spelling
from .._base.timing import EXIT_TIMEOUT
from .._job import runner
from .._job.failure_files import checked_path
from .._job.options import Options

PREFIX = "NCCL_TEARDOWN_"
_SWITCHES = ("wake_proxies", "keep_watchdog")
_seconds, _limit, _boolean = checks.typed_seconds, checks.typed_limit, spelling.switch


def _code(name: str, text: str) -> int:
    text = text.strip()
    if not (text.isascii() and text.isdigit() and len(text) < 4):
        raise ValueError(f"{name} must be from 0 to 255, not {text!r}")
    return checks.integer(name, int(text), 0, 255)


def _action(name: str, text: str) -> str:
    return checks.choice(name, spelling.plain(text), ("exit", "report"))


def _folder(name: str, text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text)))  # The script may change its directory.


# Name: how to read it, its default, and its help.
OPTIONS: dict[str, tuple[Callable[[str, str], Any], Any, str]] = {
    "teardown_timeout": (_seconds, Options.teardown_timeout, "seconds for the teardown itself"),
    "peer_timeout": (_seconds, Options.peer_timeout, "seconds for late ranks and slow work"),
    "on_peer_failure": (_action, "exit", "'exit' once blocked, or 'report' when the script ends"),
    "preempt_timeout": (_seconds, Options.preempt_timeout, "seconds for saves after SIGTERM"),
    "hang_warning": (_limit, Options.hang_warning, "seconds until a hang is logged, or 'off'"),
    "hang_timeout": (_limit, None, "seconds until a hang ends the job"),
    "exit_timeout": (_seconds, EXIT_TIMEOUT, "seconds that the interpreter gets after a failure"),
    "stuck_exit_code": (_code, 0, "exit code of finished work whose teardown was stuck"),
    "report_dir": (_folder, None, "folder for each rank's report, as rank-N.json"),
    "wake_proxies": (_boolean, False, "wake NCCL's proxy threads to free faster"),
    "keep_watchdog": (_boolean, False, "leave torch's NCCL watchdog as it is"),
    "preempt_signals": (spelling.signals, Options.preempt_signals, "signals that mean preemption"),
    "termination_log": (checked_path, None, "file for the cause of a failure"),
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
    for name, (_, default, summary) in OPTIONS.items():
        usual, other = _flags(name)
        how: dict[str, Any] = {"action": "store_const", "const": "1"}
        if name not in _SWITCHES:
            shown = ",".join(s.name for s in default) if isinstance(default, tuple) else default
            how, summary = {"metavar": "VALUE"}, f"{summary} (default: {shown})"
        parser.add_argument(usual, help=summary, **how)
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


def variables() -> set[str]:
    """The environment variables that set options."""
    return {PREFIX + name.upper() for name in OPTIONS}


def settings_from(
    flags: Mapping[str, str | None], environment: Mapping[str, str]
) -> runner.Settings:
    """Raises ValueError, naming the flag or the variable."""
    known = variables()
    for variable in environment:
        if variable.startswith(PREFIX) and variable not in known:
            raise ValueError(f"{variable} is not an option; these are: {', '.join(sorted(known))}")
    values: dict[str, Any] = {}
    for name, (read, default, _) in OPTIONS.items():
        source, text = _flag(name), flags.get(name)
        if text is None:
            source, text = PREFIX + name.upper(), environment.get(PREFIX + name.upper()) or None
        values[name] = default if text is None else read(source, text)
    own = {name: values.pop(name) for name in ("exit_timeout", "stuck_exit_code", "report_dir")}
    return runner.Settings(Options(**values), **own)


def _become_main(argv: list[str], first_path: str) -> dict[str, Any]:
    module = ModuleType("__main__")
    module.__dict__.update(__builtins__=builtins, __annotations__={})
    sys.modules["__nccl_teardown_main__"] = sys.modules["__main__"]  # Its frame is still running.
    sys.modules["__main__"] = module
    sys.argv = argv
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = first_path
    return module.__dict__


def _run_module(name: str, arguments: list[str]) -> None:
    _become_main(["-m", *arguments], os.getcwd())
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]


def _run_script(script: str, arguments: list[str]) -> None:
    path = os.path.join(os.getcwd(), script)
    if pkgutil.get_importer(path) is not None:  # A folder or a zip file.
        _become_main([script, *arguments], path)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        return
    names = _become_main([script, *arguments], os.path.dirname(os.path.realpath(path)))
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    names.update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), names)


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
        settings = settings_from(flags, os.environ)
        if settings.report_dir is not None:
            settings.report_dir.mkdir(parents=True, exist_ok=True)
    except ValueError as error:
        parser.error(str(error))
    except OSError as error:
        parser.error(f"cannot make the folder for --report-dir: {error}")

    if program[0] == "-m":
        runner.run(
            functools.partial(_run_module, program[1], [*from_launcher, *program[2:]]), settings
        )
    else:
        runner.run(
            functools.partial(_run_script, program[0], [*from_launcher, *program[1:]]), settings
        )
    return 0
