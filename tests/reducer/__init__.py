"""The contract: whatever backward does on each rank, the mean is right."""
