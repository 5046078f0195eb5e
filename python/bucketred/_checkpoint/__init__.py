"""Checkpoints, imported on first use. docs/checkpoints.md describes the format.

Nothing here watches training: what a save must know of the past is kept in `_reducer`.
"""
