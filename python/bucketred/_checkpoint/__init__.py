"""Checkpoints, imported on first use. docs/checkpoints.md describes the format.

All of it runs on the thread that saves or loads. What a save must know of earlier steps is recorded
in `_reducer`, by optimizer_steps.py and trained.py.
"""
