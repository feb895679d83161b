"""Turns a seed into the plan of a program. `generated_program` runs it, in each rank."""

import random

from nccl_teardown._cli.simulate import pace

# How often each kind of step is chosen.
STEPS = {"group": 3, "reduce": 2, "destroy": 3} | dict.fromkeys(
    ["async", "send", "late", "fork", "pool", "thread", "caught", "again", "kernels", "graph"], 1
)
# Where a step runs. Programs do all their work in such places, and none of them is a failure.
PLACES = {"plain": 6} | dict.fromkeys(
    ["except", "finally", "generator", "closing generator", "finalizer", "thread"], 1
)
# One long episode, after the steps. Each crosses a time limit of ours.
ON_ANY_BACKEND = ["save", "sigterm", "suspend", "store blinks", "finalizer at exit"]
EPISODES = {
    "gloo": [*ON_ANY_BACKEND, "connections dropped"],
    "nccl": [*ON_ANY_BACKEND, "gpu-bound", "capture", "long last step", "late ranks are busy"],
}
SHORT_TEARDOWN, SHORT_PREEMPT = {"teardown_timeout": 4}, {"preempt_timeout": 3}


def _pick(dice, weights):
    return dice.choices(list(weights), list(weights.values()))[0]


def _steps(dice, backend, size, *, may_init_again):
    """Each is its kind, the ranks that take it, its place, and its arguments."""
    everyone = list(range(size))
    steps, groups, made = [], {0: (everyone, backend)}, 0

    def some(ranks):
        return sorted(dice.sample(ranks, dice.randint(1, len(ranks))))

    for _ in range(dice.randint(2, 9)):
        kind, place = _pick(dice, STEPS), _pick(dice, PLACES)
        name, who = dice.choice(list(groups)), dice.choice(everyone)
        if kind == "group":
            made += 1
            groups[made] = (some(everyone), dice.choice([backend, "gloo"]))
            steps.append(("group", everyone, place, made, *groups[made]))
            steps.append(("reduce", groups[made][0], place, made))
        elif kind in ("reduce", "async"):
            steps.append((kind, groups[name][0], place, name))
        elif kind == "send":
            pair = dice.sample(everyone, 2)
            steps.append((kind, pair, place, *pair))
        elif kind == "destroy" and len(groups) > 1:
            name = dice.choice([key for key in groups if key])
            members, its_backend = groups.pop(name)
            # From NCCL 2.32, torch's own destroy hangs unless every member calls it.
            callers = members if its_backend == "nccl" and dice.random() < 0.9 else some(members)
            steps.append((kind, callers, place, name, dice.random() < 0.5))
        elif kind == "again" and may_init_again:
            groups = {0: (everyone, backend)}
            steps.append((kind, everyone, place))
        elif kind in ("kernels", "graph") and backend == "nccl":
            steps.append((kind, some(everyone), place, round(dice.uniform(0.1, 1.2), 2)))
        elif kind in ("late", "fork", "pool", "thread", "caught"):
            steps.append((kind, [who], place, round(dice.uniform(0.1, 1.2), 2)))
    return steps


def _episode(dice, kind, backend):
    """Its details, the limits that it scales down, and what happens to it from outside."""
    if kind == "save":
        details = {
            "in_place": dice.random() < 0.7,
            "peer_fails": dice.random() < 0.7,
            "work_pending": backend == "nccl" and dice.random() < 0.6,
        }
        return details, SHORT_PREEMPT, None
    if kind == "sigterm":
        details = {
            "handler": dice.choice([None, None, "returns", "exits"]),
            "during_save": dice.random() < 0.4,
            "saves_in_finally": dice.random() < 0.6,
        }
        return details, SHORT_PREEMPT, "sigterm"
    if kind == "suspend":
        return {"at_the_end": backend == "nccl" and dice.random() < 0.7}, SHORT_TEARDOWN, kind
    if kind in ("store blinks", "connections dropped"):
        return {}, SHORT_TEARDOWN, kind
    return {}, SHORT_TEARDOWN if kind == "long last step" else {}, None


def _endings(dice, backend, size, usual, odds):
    endings = [dice.choice(usual)] * size
    odd = ["raise", "exit 7", "exit 256", "os._exit", "exec", "return"]
    odd += ["one more batch", "lonely async"] if backend == "gloo" else []
    if dice.random() < odds:
        endings[dice.randrange(size)] = dice.choice(odd)
    if backend == "nccl" and len(set(endings)) > 1 and dice.random() < 0.8:
        endings = [{"destroy": "return", "finally": "return"}.get(e, e) for e in endings]
    return endings


def plan_for(seed, framework=None):
    """Odd seeds run on the timed device, and even ones on Gloo."""
    dice = random.Random(f"{seed} {framework}")
    backend, size = "nccl" if seed % 2 else "gloo", dice.choice([2, 2, 3])
    kind = dice.choice(EPISODES[backend]) if dice.random() < 0.6 else None
    if framework and kind in ("store blinks", "connections dropped", "finalizer at exit"):
        kind = None  # The framework needs its store, and the world's end is its own.
    if kind in ("gpu-bound", "late ranks are busy"):
        size = 3
    details, limits, event = _episode(dice, kind, backend)
    usual = ["return", "exit 0"] + ["destroy", "finally"] * (kind != "finalizer at exit")
    has_outer_store = kind in ("store blinks", "connections dropped")
    speeds = dice.choice([0.001, 0.01]), dice.choice([0.001, 0.02]), dice.choice([4, 64, 1024])
    return {
        "framework": framework,
        "backend": backend,
        "size": size,
        "env": pace(*speeds) if backend == "nccl" else {},
        "steps": _steps(dice, backend, size, may_init_again=not (framework or has_outer_store)),
        "episode": kind,
        "details": details,
        "episode_place": dice.choice([*PLACES, "except", "except"]),
        "limits": limits,
        "event": event,
        "trainer_raises": framework == "lightning" and dice.random() < 0.3,
        "last_work": [dice.choice([0, 0, 0.3, 1.5]) for _ in range(size)],
        "endings": _endings(dice, backend, size, usual, 0 if kind else 0.7),
        "destroy_place": _pick(dice, PLACES),
    }
