"""Stands in for the `deepspeed` package, for scripts and for Accelerate and transformers."""
