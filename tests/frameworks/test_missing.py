"""An integration whose framework is not installed."""

import sys

import pytest

from support import docs


@pytest.mark.parametrize("heading", ["megatron-core", "Megatron-Bridge", "Lightning and NeMo"])
def test_a_missing_framework_is_named(raw_ranks, heading):
    def main(code):
        sys.modules.update(dict.fromkeys(["megatron", "lightning", "pytorch_lightning"]))
        exec(code)

    (process,) = raw_ranks(main, size=1, code=docs.example(heading)).wait()
    last = process.err.splitlines()[-1]
    assert last.startswith("ImportError: this integration") and "install" in last
