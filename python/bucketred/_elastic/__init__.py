"""Going on without lost ranks, and taking replacements in. Start at `protocol`."""
