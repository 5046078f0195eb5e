"""The wrapper, and the calls that make one: `DDP`, `attach` and `shard`."""
