"""Watches peers, reports waits that last too long, and lets Ctrl-C end them."""
