"""Which models the native kernels serve. The predictor chooses its decoder by it, and preflight estimates memory."""

from typing import Any

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")

_ANY_LENGTH = 2**31
_ROPES = ("default", "linear", "llama3")
_MULTIPLE = 16
# Without these, transformers would use defaults that differ between the families.
_REQUIRED = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")


def native_context(config: dict[str, Any]) -> int:
    """The most tokens for which the kernels compute what transformers does; 0 if they never do."""
    family = config.get("model_type")
    if family not in FAMILIES or not all(key in config for key in _REQUIRED):
        return 0
    if family != "llama" and "num_key_value_heads" not in config:
        return 0
    slides = family == "mistral" or config.get("use_sliding_window")
    window = config.get("sliding_window", 4096) if slides else None
    try:
        rope, sizes = rope_of(config), (config["hidden_size"], config["intermediate_size"], head_width_of(config))
        fits = (
            config.get("hidden_act", "silu") == "silu"
            and rope["rope_type"] in _ROPES
            and rope.get("partial_rotary_factor", 1) == 1
            and not any(size % _MULTIPLE for size in sizes)
        )
        return int(min(window or _ANY_LENGTH, _ANY_LENGTH)) if fits else 0
    except (AttributeError, TypeError, ValueError, OverflowError):  # a submitted setting can hold anything
        return 0


def head_width_of(config: dict[str, Any]) -> int:
    usual = 128 if config["model_type"] == "qwen3" else config["hidden_size"] // config["num_attention_heads"]
    return config.get("head_dim") or usual


def rope_of(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 writes `rope_parameters`; before, the same was spread over several keys."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    outer = ("rope_theta", "partial_rotary_factor")
    defaults = {
        "rope_type": given.get("type", "default"),
        "rope_theta": 10000.0,
        "original_max_position_embeddings": config.get("max_position_embeddings"),
    }
    return defaults | {key: config[key] for key in outer if config.get(key) is not None} | given
