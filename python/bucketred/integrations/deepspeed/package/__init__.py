"""Replaces the `deepspeed` package, for scripts and for frameworks. Start at `presence`."""
