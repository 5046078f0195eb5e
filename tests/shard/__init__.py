"""Sharded optimizer state, gradients and weights."""
