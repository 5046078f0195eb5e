"""`bucketred run` and `bucketred store`. Start at `agent`."""
