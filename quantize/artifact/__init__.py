"""Plans and writes an artifact: its layout, quantization schemes, shards and destination."""
