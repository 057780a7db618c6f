"""Builds a servable artifact from a Hugging Face checkpoint: validates it, merges a LoRA, quantizes and uploads."""
