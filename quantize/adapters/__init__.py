"""A PEFT LoRA adapter, merged into its base model while that streams by."""
