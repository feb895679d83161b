"""The load that a large job's ending puts on its store. Run `python -m benchmarks.scale --help`.

This measures our protocol, and not a user's cluster, so it is not part of the package.
"""
