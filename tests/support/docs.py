"""The examples in the docs, so that the tests run what readers copy."""

import re
import shlex

from .launcher import ROOT


def example(heading, page="docs/frameworks.md"):
    """The first code block under `heading`."""
    section = (ROOT / page).read_text().split(f"## {heading}\n", 1)[1]
    return re.search(r"```\w+\n(.*?)```", section, re.DOTALL)[1]


def recipe(heading):
    """What a torchrun recipe has between its own options and the user's arguments."""
    words = shlex.split(example(heading))
    assert words[:3] == ["torchrun", "--nproc-per-node", "8"] and words[-1] == "ARGS..."
    return words[3:-1]


def command(heading, page="docs/frameworks.md"):
    """The last command of a shell recipe, for two ranks and without the user's arguments."""
    words = shlex.split(example(heading, page).replace("\\\n", " ").strip().splitlines()[-1])
    return ["2" if word == "8" else word for word in words if word != "ARGS..."]
