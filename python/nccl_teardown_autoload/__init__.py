"""What `import torch` calls. It stands apart, so that nccl_teardown is imported only if wanted."""

import os
import sys


def load() -> None:
    """Never raises, since torch's import would fail."""
    if os.environ.get("NCCL_TEARDOWN", "").strip().lower() in ("", "off"):
        return
    try:
        from nccl_teardown._job.autoload import await_world

        await_world()
    except Exception as error:
        print(f"nccl-teardown: NCCL_TEARDOWN has no effect: {error!a}", file=sys.stderr)
