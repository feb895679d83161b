"""`python -m nccl_teardown`, which is how torchrun starts the runner."""

import sys

from ._cli import main

if __name__ == "__main__":
    sys.exit(main())
