"""`bucketred.initialize`: DeepSpeed's config and engine, over `shard`."""
