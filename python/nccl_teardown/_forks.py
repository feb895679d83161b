"""Notes what the child of a fork has inherited, which it must never tear down.

This is all that importing the package loads. The other modules come later, perhaps only in the
child, and could then no longer tell the parent's world from the child's own.
"""

import os
import sys


class Inheritance:
    was_forked = False
    world: object = None  # The parent's default process group.


inheritance = Inheritance()


def default_group() -> object:
    """None if there is none, or if the program has not imported torch."""
    group = getattr(sys.modules.get("torch.distributed"), "group", None)
    return getattr(group, "WORLD", None)


def _after_fork() -> None:
    inheritance.was_forked = True
    inheritance.world = default_group()


os.register_at_fork(after_in_child=_after_fork)
