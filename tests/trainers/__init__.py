"""Real trainers at pinned releases, unchanged, with bucketred in DeepSpeed's place."""
