"""Decides which of the embedded engine's decoders can run a config. The predictor and preflight both use this."""

from typing import Any

from quantize.architectures.families import DECODERS, ENCODERS
from quantize.architectures.prequantized import is_profile_format

# The model types that the native kernels implement.
NATIVE_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
ANY_LENGTH = 2**31

# The native kernels cannot run a config that sets one of these. A test accounts for every key that transformers reads.
UNSUPPORTED_KEYS = (
    *("attention_chunk_size", "kv_sharing_modes", "mlp_layer_types", "mtp_layer_types", "per_layer_config"),
    *("fusion_config", "is_encoder_decoder", "text_config", "decoder", "generator", "num_heads"),
    "original_max_position_embeddings",
)

# The supported RoPE types, and the parameters that each takes besides rope_theta.
_ROPE_PARAMETERS = {"default": (), "linear": ("factor",), "llama3": ("factor", "low_freq_factor", "high_freq_factor")}
_COMMON_ROPE_KEYS = ("type", "rope_type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
_SIZE_MULTIPLE = 16
# These lie well within float32. Values beyond them are left to preflight's dry run.
_MIN_VALUE, _MAX_VALUE = 1e-20, 1e20
# Without these keys, transformers would use defaults that differ between the families.
_REQUIRED = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")


def native_context(config: dict[str, Any]) -> int:
    """Returns the longest context in which the native kernels match transformers, or 0 if they never do."""
    family = config.get("model_type")
    if family not in NATIVE_FAMILIES or not all(key in config for key in _REQUIRED):
        return 0
    if family != "llama" and "num_key_value_heads" not in config:
        return 0
    slides = family == "mistral" or (family != "llama" and config.get("use_sliding_window"))
    window = config.get("sliding_window", 4096) if slides else None
    try:
        sizes = (config["hidden_size"], config["intermediate_size"], head_dim_of(config))
        fits = (
            not any(config.get(key) not in (None, False) for key in UNSUPPORTED_KEYS)
            and not any(size % _SIZE_MULTIPLE for size in sizes)
            and config.get("hidden_act", "silu") == "silu"
            and config.get("is_causal", True) is True
            and _is_positive(config.get("rms_norm_eps", 1))
            and (config.get("pad_token_id") or 0) >= -1
            and set(config.get("layer_types") or ()) <= {"full_attention", "sliding_attention" if window else None}
            and (window is None or _is_positive(window))
            and _has_plain_rope(config)
            and (not config.get("quantization_config") or is_profile_format(config["quantization_config"]))
        )
        return int(min(window or ANY_LENGTH, ANY_LENGTH)) if fits else 0
    except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError):  # a setting can hold anything
        return 0


def shared_context(config: dict[str, Any]) -> int:
    """Returns the longest context in which torch can share one prompt's cache among all candidates, or 0.

    Sharing needs custom attention masks, so it is limited to the families whose attention a mask fully determines.
    """
    if config.get("model_type") not in DECODERS or config.get("use_bidirectional_attention"):
        return 0
    if not config.get("is_causal", True) or config.get("per_layer_config") or config.get("kv_sharing_modes"):
        return 0
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    if isinstance(rope, dict) and (rope.get("rope_type") or rope.get("type")) in ("longrope", "su", "yarn"):
        if "short_factor" not in rope:
            return ANY_LENGTH
        # Beyond this length, LongRoPE rotates every position differently.
        limit = config.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings")
        return limit if type(limit) is int else 0
    return ANY_LENGTH


def padded_context(config: dict[str, Any]) -> int:
    """Returns the longest context in which padding changes no classifier score, so that texts can share a batch.

    In other families padding can change a score: they pool or convolve over it, or miss a nested pad_token_id.
    """
    return ANY_LENGTH if config.get("model_type") in ENCODERS else shared_context(config)


def head_dim_of(config: dict[str, Any]) -> int:
    usual = 128 if config["model_type"] == "qwen3" else config["hidden_size"] // config["num_attention_heads"]
    return config.get("head_dim") or usual


def rope_of(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the RoPE settings. transformers 5 writes `rope_parameters`; older releases used several keys."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    outer = ("rope_theta", "partial_rotary_factor")
    defaults = {
        "rope_type": given.get("type", "default"),
        "rope_theta": 10000.0,
        "original_max_position_embeddings": config.get("max_position_embeddings"),
    }
    return defaults | {key: config[key] for key in outer if config.get(key) is not None} | given


def _has_plain_rope(config: dict[str, Any]) -> bool:
    rope = rope_of(config)
    numbers = _ROPE_PARAMETERS[rope["rope_type"]]
    is_llama3 = rope["rope_type"] == "llama3"
    return (
        set(rope) <= {*_COMMON_ROPE_KEYS, *numbers}
        and config.get("rope_theta", 1) is not None
        and all(_is_positive(rope[key]) for key in ("rope_theta", *numbers))
        and rope.get("partial_rotary_factor", 1) == 1
        and (not is_llama3 or _is_positive(rope["original_max_position_embeddings"]))
        and (not is_llama3 or rope["low_freq_factor"] < rope["high_freq_factor"])
    )


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and _MIN_VALUE < value < _MAX_VALUE
