"""Reads the checkpoints that DeepSpeed 0.9 and later has written. It needs no DeepSpeed."""
