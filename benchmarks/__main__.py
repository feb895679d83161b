"""python -m benchmarks: `nccl-teardown bench --all`."""

import sys

from nccl_teardown._bench import command

if __name__ == "__main__":
    sys.exit(command.main(["--all", *sys.argv[1:]], "python -m benchmarks"))
