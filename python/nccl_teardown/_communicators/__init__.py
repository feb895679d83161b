"""Raw NCCL communicators, owned by the native module."""
