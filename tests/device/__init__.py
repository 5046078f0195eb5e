"""What only a card has: streams, device syncs and launch order."""
