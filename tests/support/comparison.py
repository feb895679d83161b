"""Runs a program plainly and under each way in, and says how the endings differ."""

import contextlib
import re
import signal
import time
from dataclasses import dataclass, field

from .director import Director


def ways_with(limits, framework=None):
    """The launcher's options for each way in. Each way gets those of `limits` that it has."""
    of_install = {name: value for name, value in limits.items() if name != "preempt_timeout"}
    if framework:
        return {framework: {"integration": limits if framework == "lightning" else of_install}}

    def call(function, options):
        return f"nt.{function}({', '.join(f'{name}={value}' for name, value in options.items())})"

    def switched(mode):
        """The ranks are forked with torch imported, so this does what its import would."""
        variables = {f"NCCL_TEARDOWN_{name.upper()}": str(value) for name, value in limits.items()}
        variables |= {"NCCL_TEARDOWN": mode, "NCCL_TEARDOWN_REPORT_DIR": "reports"}
        load = "import nccl_teardown_autoload\nnccl_teardown_autoload.load()"
        return {"around": f"os.environ.update({list(variables.items())})\n{load}\n{{}}"}

    return {
        "on": switched("on"),
        "observe": switched("observe"),
        "runner": {"runner": [f"--{name}={value}" for name, value in limits.items()]},
        "guard": {"around": f"with {call('guard', limits)}:\n    {{}}"},
        "install": {"around": f"{call('install', of_install)}\n{{}}"},
    }


EVERY_WAY = ways_with({})
WAYS = {name: EVERY_WAY[name] for name in ("runner", "guard", "install")}
# How Gloo and the store say that a peer has gone. Such an error is a symptom, and never the first.
SYMPTOM = re.compile(
    r"by peer|Connection (closed|reset)|Broken pipe|Failed to recv|DistNetworkError|[Ss]ocket"
)
DISOWNS = re.compile("its output must not be used")


class DifferenceError(AssertionError):
    """A program ended worse with us."""


@dataclass(frozen=True)
class Ending:
    codes: list
    files: dict
    output: list
    errors: list  # The last line of each rank's traceback, or None.
    checkpoints: dict = field(default_factory=dict)  # The step in each one that is whole.
    disowns_work: bool = False  # Whether our log says that its results cannot be trusted.

    @classmethod
    def of(cls, job):
        files = {path.name: path.read_text() for path in job.folder.glob("*.saved")}
        lines = {path.name: path.read_text().split() for path in job.folder.glob("*.ckpt")}
        whole = {name: int(found[0]) for name, found in lines.items() if found[-1:] == ["end"]}
        # A shell shows the same for both.
        codes = [-signal.SIGTERM if code == 128 + signal.SIGTERM else code for code in job.codes]
        errors, disowns = [last_error(r.err) for r in job], any(DISOWNS.search(r.err) for r in job)
        return cls(codes, files, [r.out for r in job], errors, whole, disowns)


def last_error(text):
    text = re.sub(r"(?m)^(\[rank\d+\]: )+", "", text)
    # The manual allows this line of the log, whose traceback is no error.
    text = re.sub(r"while handling this exception.*\n(?:Traceback .*\n|[ \t].*\n)+", "", text)
    found = re.findall(r"(?m)^Traceback .*\n(?:[ \t].*\n)+(.*)", text)
    return found[-1] if found else None


def differences(plain, ours, way=""):
    """Only those that docs/jobs.md does not allow."""
    if None in ours.codes:
        return [f"it did not end: {ours.codes}"]
    if way == "observe" and plain.codes != ours.codes:
        return [f"the codes {plain.codes} became {ours.codes}"]
    if not any(plain.codes):
        parts = ("codes", "files", "output", "errors", "checkpoints", "disowns_work")
        return [
            f"{part}: {getattr(plain, part)} became {getattr(ours, part)}"
            for part in parts
            if getattr(plain, part) != getattr(ours, part)
        ]
    found = [
        f"the file {name} is missing or differs"
        for name, text in plain.files.items()
        if ours.files.get(name) != text
    ]
    found += [
        f"the checkpoint {name} is torn or older"
        for name, step in plain.checkpoints.items()
        if ours.checkpoints.get(name, -1) < step
    ]
    for rank, (code, error) in enumerate(zip(plain.codes, plain.errors, strict=True)):
        own_failure = code and not (error and SYMPTOM.search(error))
        if own_failure and (ours.codes[rank], ours.errors[rank]) != (code, error):
            found.append(f"rank {rank}: {code, error} became {ours.codes[rank], ours.errors[rank]}")
        elif code and not ours.codes[rank]:
            found.append(f"rank {rank} failed, and now exits 0")
        elif not code and ours.codes[rank] not in (0, 1):  # A peer's failure turns 0 into 1.
            found.append(f"rank {rank}: 0 became {ours.codes[rank]}")
    return found


def run(ranks, program, limit, event=None, env=None, **options):
    with contextlib.closing(Director(event)) as director:
        began, job = (
            time.monotonic(),
            ranks(program, env=(env or {}) | director.variables, **options),
        )
        job.until(lambda: director.follow(job) or None not in job.codes, limit)
        ending, seconds = Ending.of(job), time.monotonic() - began
        shown = f"in {job.folder}: {[rank.messages for rank in job]}"
        job.kill()
    return ending, seconds, shown


def compare(ranks, program, *, ways=WAYS, plain_limit=60, **options):
    """Returns the plain ending, or None if that hangs and there is nothing to compare."""
    plain, seconds, _ = run(ranks, program, plain_limit, **options)
    if None in plain.codes:
        return None
    for way, entry in ways.items():
        # On a quiet machine this is less than any of the default timeouts.
        ours, _, shown = run(ranks, program, 18 + 3 * seconds, **options, **entry)
        found = differences(plain, ours, way)
        if found and any(plain.codes):
            # Plain torch has races at exit. A failure counts only if it comes again.
            again = run(ranks, program, plain_limit, **options)[0]
            found = found if None in again.codes else differences(again, ours, way)
        if found:
            raise DifferenceError(f"under the {way}: {found}\nplain: {plain}\n{shown}")
    return plain
