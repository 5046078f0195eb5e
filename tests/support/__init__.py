"""What the multi-process tests share: ranks, an oracle, small models and the simulated card."""
