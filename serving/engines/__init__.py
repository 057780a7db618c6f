"""The code that holds weights: the embedded and vLLM inference engines, and the reward model."""
