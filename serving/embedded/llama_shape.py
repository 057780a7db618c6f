"""The models that the native kernels can run, and their dimensions: Llama and its close relatives."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from serving.checkpoint import Floats

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_ROPES = ("default", "linear", "llama3")
_MULTIPLE = 16
# Without these, transformers would use defaults that differ between the families.
_REQUIRED = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")


@dataclass(frozen=True)
class LlamaShape:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_width: int
    vocabulary: int
    epsilon: float
    tied: bool
    rope: dict[str, Any]

    @classmethod
    def of(cls, config: dict[str, Any], context: int) -> "LlamaShape | None":
        """None if the kernels would not compute what transformers does, for sequences up to `context` tokens."""
        family = config.get("model_type")
        if family not in _FAMILIES or not all(key in config for key in _REQUIRED):
            return None
        if family != "llama" and "num_key_value_heads" not in config:
            return None
        heads = config["num_attention_heads"]
        shape = cls(
            layers=config["num_hidden_layers"],
            hidden=config["hidden_size"],
            intermediate=config["intermediate_size"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_width=config.get("head_dim") or (128 if family == "qwen3" else config["hidden_size"] // heads),
            vocabulary=config["vocab_size"],
            epsilon=config.get("rms_norm_eps", 1e-6),
            tied=config.get("tie_word_embeddings", False),
            rope=_rope(config),
        )
        slides = family == "mistral" or config.get("use_sliding_window")
        fits = (
            config.get("hidden_act", "silu") == "silu"
            and not (slides and (config.get("sliding_window", 4096) or context) < context)
            and shape.rope["rope_type"] in _ROPES
            and shape.rope.get("partial_rotary_factor", 1) == 1
            and not any(size % _MULTIPLE for size in (shape.hidden, shape.intermediate, shape.head_width))
        )
        return shape if fits else None

    def rotary_table(self, positions: int) -> Floats:
        """For each position, the cosines of its angles and then their sines."""
        rope = self.rope
        frequencies = float(rope["rope_theta"]) ** -(np.arange(0, self.head_width, 2) / self.head_width)
        if rope["rope_type"] == "linear":
            frequencies /= rope["factor"]
        elif rope["rope_type"] == "llama3":
            # Slow waves are stretched by the factor, fast ones are kept, and those between are blended.
            turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
            kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
            frequencies *= kept + (1 - kept) / rope["factor"]
        angles = np.outer(np.arange(positions), frequencies)
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 writes `rope_parameters`; before, the same was spread over several keys."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    outer = ("rope_theta", "partial_rotary_factor")
    defaults = {
        "rope_type": given.get("type", "default"),
        "rope_theta": 10000.0,
        "original_max_position_embeddings": config.get("max_position_embeddings"),
    }
    return defaults | {key: config[key] for key in outer if config.get(key) is not None} | given
