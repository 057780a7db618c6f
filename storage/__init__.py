"""Bytes in and out: the Hub, S3, folders, the manifest and the journal."""
