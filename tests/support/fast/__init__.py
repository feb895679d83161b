"""Whole jobs in one thread: the real job layer on a fake torch, store, system and clock."""
