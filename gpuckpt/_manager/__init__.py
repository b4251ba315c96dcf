"""Runs of checkpoints: when to save, what to keep, and where to resume."""
