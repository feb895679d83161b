"""Seeded programs, run plainly and under each way in. NCCL is real, on the timed device.

To replay one, run this file with `-m slow --first-seed SEED --programs 1`.
"""

import pytest

from support.comparison import compare, ways_with
from support.generator import plan_for

pytestmark = pytest.mark.slow

FRAMEWORKS = {
    None: ((), ()),
    "lightning": (("lightning.pytorch",), pytest.mark.framework("lightning.pytorch")),
    "megatron": (
        ("torch._inductor.compile_fx", "torch.distributed.checkpoint", "networkx"),
        pytest.mark.framework("megatron.core"),
    ),
}


# The kinds of difference that the generator has found: a program that shows each, and the way in.
FOUND = {
    "a-blink-of-the-store": (None, 2, "runner"),
    "a-finalizer-at-exit": (None, 3, "runner"),
    "a-save-beside-a-failure": (None, 4, "runner"),
    "a-long-last-step": (None, 9, "runner"),
    "a-capture-while-a-peer-waits": (None, 19, "runner"),
    "a-save-that-a-handler-starts": (None, 28, "runner"),
    "a-save-in-a-finally-after-sigterm": (None, 40, "runner"),
    "dropped-connections": (None, 42, "runner"),
    "a-suspension-in-the-last-step": (None, 143, "runner"),
    "a-handlers-exit-inside-an-except": (None, 394, "runner"),
    "a-handlers-exit-from-a-join": (None, 424, "runner"),
}


def case(framework, seed, *more, marks=(), name=None):
    marks = [*marks]
    if framework:
        marks += [FRAMEWORKS[framework][1], pytest.mark.xdist_group(framework)]
    return pytest.param(
        framework, seed, *more, marks=marks, id=name or f"{framework or 'torch'}-{seed}"
    )


def pytest_generate_tests(metafunc):
    if metafunc.function is test_it_ends_as_it_does_without_us:
        first, count = map(metafunc.config.getoption, ("first_seed", "programs"))
        cases = [case(None, seed) for seed in range(first, first + count)]
        for framework in ("lightning", "megatron"):
            cases += [case(framework, first + 3 + index) for index in range(max(count // 12, 1))]
        metafunc.parametrize(("framework", "seed"), cases)


def main(plan, integration=None):
    from support import generated_program

    generated_program.run(plan, integration)


def compare_plan(launcher_with, plan, only=None):
    print(plan)
    ways = ways_with(plan["limits"], plan["framework"])
    if plan["episode"] == "finalizer at exit":
        del ways["guard"]  # The end of its block is the program's own destroy.
    return compare(
        launcher_with("torch", "torch.distributed", *FRAMEWORKS[plan["framework"]][0]),
        main,
        ways={only: ways[only]} if only else ways,
        plain_limit=90 if plan["framework"] else 45 if plan["episode"] else 25,
        event=plan["event"],
        size=plan["size"],
        env=plan["env"],
        plan=plan,
    )


def test_it_ends_as_it_does_without_us(launcher_with, pytestconfig, framework, seed):
    plan, only = plan_for(seed, framework), None
    if (ways := pytestconfig.getoption("ways").split(",")) != ["all"] and not framework:
        if plan["episode"] == "finalizer at exit" and ways != ["guard"]:
            ways = [way for way in ways if way != "guard"]
        only = ways[seed % len(ways)]
    plain = compare_plan(launcher_with, plan, only)
    if plain is None:
        pytest.skip("it hangs under plain torch, so there is nothing to compare")
    print(
        "plain:",
        plan["backend"],
        only,
        bool(plan["env"]),
        "fails" if any(plain.codes) else "finishes",
    )


@pytest.mark.parametrize(("framework", "seed", "way"), [case(*FOUND[n], name=n) for n in FOUND])
def test_a_difference_that_the_generator_has_found(launcher_with, framework, seed, way):
    assert compare_plan(launcher_with, plan_for(seed, framework), way) is not None
