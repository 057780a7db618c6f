"""Readers for the files of a Hugging Face checkpoint: weights, tokenizer files and JSON settings."""
