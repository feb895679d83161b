"""The engine of `nccl-teardown bench`."""
