"""`python -m bucketred doctor`."""
