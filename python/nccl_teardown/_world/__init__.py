"""One default process group: this rank's progress, and the search for a cause among the ranks."""
