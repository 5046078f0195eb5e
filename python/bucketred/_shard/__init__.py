"""Sharding's Python side: the optimizer's step. The gradients' way there is in csrc/shard."""
