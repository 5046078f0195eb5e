"""Lost ranks, replacements and restarts."""
