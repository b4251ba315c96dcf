"""The local tier: recent steps in a folder on each node, beside a run directory that is slower."""
