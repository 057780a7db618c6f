"""Asks transformers about untrusted configs and tokenizers, in a resource-limited worker process, with a cache."""
