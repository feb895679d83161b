"""One default process group: its store, its peers, and the teardown of its groups."""
