"""The end of the process: errors, saves, peers and the exit code."""
