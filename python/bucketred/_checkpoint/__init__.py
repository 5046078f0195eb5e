"""Checkpoints. docs/checkpoints.md describes the format.

`storage` imports `torch.distributed.checkpoint`, which is slow, so it is imported on first use.
"""
