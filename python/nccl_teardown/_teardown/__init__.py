"""One call that frees process groups: drain, agree, free, clear. It knows nothing of jobs."""
