"""What `python -m bucketred.patch` does inside each process that it starts."""
