"""Runs of checkpoints: when to save, what to keep, and where to resume."""

from .manager import CheckpointManager

__all__ = ["CheckpointManager"]
