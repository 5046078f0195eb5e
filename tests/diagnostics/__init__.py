"""What bucketred reports: drift, stalls and explanations."""
