"""Merges a PEFT LoRA adapter into its base model while the weights stream. PeftModel's forward pass is the reference.

`source` opens the adapter with its base, `planning` derives each tensor's `TensorChange` from headers and configs, and
`merger` computes the changed weights.
"""
