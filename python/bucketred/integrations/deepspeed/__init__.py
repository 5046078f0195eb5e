"""DeepSpeed's config and engine, over `shard`. Start at `entry`.

Nothing in here is public. Use `bucketred.initialize`, or `python -m bucketred.patch`.
"""
