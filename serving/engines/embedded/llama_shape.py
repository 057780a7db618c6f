"""The dimensions of a model that the native kernels can run: Llama and its close relatives."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantize.architectures.embedded_engine import head_dim_of, native_context, rope_of
from serving.artifacts.checkpoint import Floats


@dataclass(frozen=True)
class LlamaShape:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_width: int
    vocabulary: int
    epsilon: float  # of RMSNorm
    tied: bool  # True if lm_head shares the embedding's weights
    rope: dict[str, Any]

    @classmethod
    def from_config(cls, config: dict[str, Any], context: int) -> "LlamaShape | None":
        """Returns the shape, or None if the kernels would not match transformers on sequences of `context` tokens."""
        if native_context(config) < max(context, 1):
            return None
        heads = config["num_attention_heads"]
        return cls(
            layers=config["num_hidden_layers"],
            hidden=config["hidden_size"],
            intermediate=config["intermediate_size"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_width=head_dim_of(config),
            vocabulary=config["vocab_size"],
            epsilon=config.get("rms_norm_eps", 1e-6),
            tied=config.get("tie_word_embeddings", False),
            rope=rope_of(config),
        )

    def rotary_table(self, positions: int) -> Floats:
        """Returns a row for each position: the cosines of its RoPE angles, then their sines."""
        rope = self.rope
        frequencies = float(rope["rope_theta"]) ** -(np.arange(0, self.head_width, 2) / self.head_width)
        if rope["rope_type"] == "linear":
            frequencies /= rope["factor"]
        elif rope["rope_type"] == "llama3":
            # Low frequencies are divided by the factor, high ones are kept, and those between are interpolated.
            turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
            kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
            frequencies *= kept + (1 - kept) / rope["factor"]
        angles = np.outer(np.arange(positions), frequencies)
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)
