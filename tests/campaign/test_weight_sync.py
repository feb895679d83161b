"""The example's trainer and engine, for many cycles, on the real NCCL on the simulated device."""

import json
import sys
from collections import Counter

import pytest

from support.launcher import ROOT, SEPARATE_HOSTS, run

DRIVER = """
import ctypes, gc, json, os, random, sys, time
from pathlib import Path
import weight_sync

def usage(pid):
    resident = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
    counts = {name: len(os.listdir(f"/proc/{pid}/{name}")) for name in ("task", "fd")}
    return counts | {"megabytes": resident / 2**20}

def settled(trainer, step):
    assert any(trainer.send(step, None) for _ in range(3))
    time.sleep(2)
    gc.collect()
    return usage(os.getpid()) | {"blocks": ctypes.CDLL(None).simulatedLiveBlocks()}

if __name__ == "__main__":
    seed, cycles = map(int, sys.argv[1:])
    dice, trainer = random.Random(seed), weight_sync.Trainer()
    warm_up = ["engine is slow", "engine dies", "trainer is slow"] * (1 + 4 * (cycles > 100))
    sent = [(fault, trainer.send(1, fault)) for fault in warm_up]
    before = settled(trainer, 2)
    for step in range(cycles):
        fault = weight_sync.pick_fault(dice)
        sent.append((fault, trainer.send(3 + step, fault)))
    after = settled(trainer, 2)
    trainer.close()
    print(json.dumps({"before": before, "after": after, "sent": sent}))
"""


@pytest.mark.slow
@pytest.mark.timeout(0)  # The child has its own limit, which grows with the cycles.
@pytest.mark.parametrize("hosts", [{}, SEPARATE_HOSTS], ids=["one-host", "two-hosts"])
def test_links_come_and_go_and_nothing_grows(hosts, tmp_path, request):
    seed, cycles = map(request.config.getoption, ("first_seed", "cycles"))
    (tmp_path / "driver.py").write_text(DRIVER)
    # With a threshold that moves, glibc keeps NCCL's freed buffers in each thread's arena.
    env = hosts | {"PYTHONPATH": str(ROOT / "examples"), "MALLOC_MMAP_THRESHOLD_": str(1 << 20)}
    command = (sys.executable, tmp_path / "driver.py", seed, cycles)
    result = run(*command, simulated=True, env=env, limit=200 + 3 * cycles, cwd=tmp_path)
    assert result.returncode == 0, result.stderr[-5000:]  # The engine checks what it receives.
    found = json.loads(result.stdout)
    before, after = found["before"], found["after"]
    print(before, after, Counter(map(tuple, found["sent"])))
    assert not any(was_sent for fault, was_sent in found["sent"] if fault)
    assert after["task"] <= before["task"]
    assert after["fd"] <= before["fd"] + 4  # One live link has a few more than another.
    assert after["blocks"] <= before["blocks"]
    assert after["megabytes"] < before["megabytes"] + 30
