"""One machine: its tools, its S3 server and its processes."""
