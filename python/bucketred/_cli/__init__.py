"""The command lines: `bucketred run`, `store` and `doctor`, and `python -m bucketred.patch`."""
