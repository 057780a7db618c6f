"""Work on what all submissions share: the namespace, the buckets, their policies and the API key."""
