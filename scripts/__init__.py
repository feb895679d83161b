"""Checks that need environments of their own. Run each as `python -m scripts.NAME`."""
