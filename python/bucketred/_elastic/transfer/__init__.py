"""Copies all that training has changed from one rank to others. Start at `state.py`."""
