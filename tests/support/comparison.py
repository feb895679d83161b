"""Runs a program plainly and under each way in, and says how the endings differ."""

import re
import time
from dataclasses import dataclass

WAYS = {
    "runner": {"runner": []},
    "guard": {"around": "with nt.guard():\n    {}"},
    "install": {"around": "nt.install()\n{}"},
}
# How Gloo and the store say that a peer has gone. Such an error is a symptom, and never the first.
SYMPTOM = re.compile(
    r"by peer|Connection (closed|reset)|Broken pipe|Failed to recv|DistNetworkError|[Ss]ocket"
)


@dataclass(frozen=True)
class Ending:
    codes: list
    files: dict
    output: list
    errors: list  # The last line of each rank's traceback, or None.

    @classmethod
    def of(cls, job):
        files = {path.name: path.read_text() for path in job.folder.glob("*.saved")}
        return cls(job.codes, files, [rank.out for rank in job], [last_error(r.err) for r in job])


def last_error(text):
    text = re.sub(r"(?m)^(\[rank\d+\]: )+", "", text)
    found = re.findall(r"(?m)^Traceback .*\n(?:[ \t].*\n)+(.*)", text)
    return found[-1] if found else None


def differences(plain, ours):
    """Only those that docs/plain-torch.md does not allow."""
    if None in ours.codes:
        return [f"it did not end: {ours.codes}"]
    if not any(plain.codes):
        parts = ("codes", "files", "output", "errors")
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
    for rank, (code, error) in enumerate(zip(plain.codes, plain.errors, strict=True)):
        own_failure = code and not (error and SYMPTOM.search(error))
        if own_failure and (ours.codes[rank], ours.errors[rank]) != (code, error):
            found.append(f"rank {rank}: {code, error} became {ours.codes[rank], ours.errors[rank]}")
        elif code and not ours.codes[rank]:
            found.append(f"rank {rank} failed, and now exits 0")
        elif not code and ours.codes[rank] not in (0, 1):  # A peer's failure turns 0 into 1.
            found.append(f"rank {rank}: 0 became {ours.codes[rank]}")
    return found


def run(ranks, program, limit, **options):
    began, job = time.monotonic(), ranks(program, **options)
    job.until(lambda: None not in job.codes, limit)
    ending, seconds = Ending.of(job), time.monotonic() - began
    shown = f"in {job.folder}: {[rank.messages for rank in job]}"
    job.kill()
    return ending, seconds, shown


def compare(ranks, program, *, ways=tuple(WAYS), plain_limit=60, **options):
    """Returns the plain ending, or None if that hangs and there is nothing to compare."""
    plain, seconds, _ = run(ranks, program, plain_limit, **options)
    if None in plain.codes:
        return None
    for way in ways:
        # On a quiet machine this is less than any of the default timeouts.
        ours, _, shown = run(ranks, program, 18 + 3 * seconds, **options, **WAYS[way])
        found = differences(plain, ours)
        if found and any(plain.codes):
            # Plain torch has races at exit. A failure counts only if it comes again.
            again = run(ranks, program, plain_limit, **options)[0]
            found = found if None in again.codes else differences(again, ours)
        assert not found, f"under the {way}: {found}\nplain: {plain}\n{shown}"
    return plain
