"""`python -m bucketred.bench`. Only the command and the files that it writes are public."""
