"""The platform stack: what all the submissions of a cluster share."""
