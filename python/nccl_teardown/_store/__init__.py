"""How the ranks of a world talk through its store. It knows nothing of jobs."""
