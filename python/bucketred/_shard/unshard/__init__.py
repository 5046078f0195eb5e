"""Sharded parameters: stage 3. docs/stage3.md has what users see, and csrc/shard the rest."""
