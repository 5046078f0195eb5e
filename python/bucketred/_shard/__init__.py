"""The sharded optimizer's step: start at optimizer.py. Gradients reach it through csrc/shard."""
