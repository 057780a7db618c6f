"""Decides which of the embedded engine's decoders can run a config. The predictor and preflight both use this."""

from typing import Any

from quantize.architectures.families import DECODERS, ENCODERS
from quantize.architectures.prequantized import is_profile_format

# The model types that the native kernels implement.
NATIVE_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
ANY_LENGTH = 2**31

# Every key that transformers reads for those families is in one of these three lists, as a test verifies.
HANDLED_KEYS = (
    *("model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size"),
    *("num_key_value_heads", "head_dim", "hidden_act", "rms_norm_eps", "tie_word_embeddings", "pad_token_id"),
    *("attention_bias", "mlp_bias", "sliding_window", "use_sliding_window", "max_window_layers", "layer_types"),
    *("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor", "max_position_embeddings"),
    *("quantization_config", "is_causal"),
)
IRRELEVANT_KEYS = (
    *("architectures", "auto_map", "bos_token_id", "eos_token_id", "dtype", "name_or_path", "use_cache", "return_dict"),
    *("attention_dropout", "initializer_range", "gradient_checkpointing", "pretraining_tp", "chunk_size_feed_forward"),
    *("id2label", "label2id", "num_labels", "problem_type", "output_attentions", "output_hidden_states"),
    *("transformers_version", "transformers_weights", "attn_implementation", "sub_configs_defaults"),
    *("base_model_tp_plan", "base_model_pp_plan", "base_model_ep_plan", "base_model_fsdp_plan"),
    *("vision_aspect_ratio", "vision_feature_layer", "vision_feature_select_strategy"),
)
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
# Without these, transformers would use defaults that differ between the families.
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
    if config.get("is_causal") is False or config.get("per_layer_config") or config.get("kv_sharing_modes"):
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

    In other families it can: some pool or convolve over the padding, or look for the pad token in a nested config.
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
