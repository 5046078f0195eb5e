"""Communicators, transports and control exchanges."""
