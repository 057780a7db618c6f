"""Where vLLM 0.32, the version in the serving image, differs from transformers. `make test-vllm` verifies this."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from quantize.architectures.config import ModelConfig
from quantize.architectures.families import DECODERS, SLIDING_WINDOW, text_settings

# Tensor parallelism splits these layers by columns, and the layers that feed them by rows at the same places.
SPLIT_LAYERS = ("o_proj", "down_proj", "w2", "c_proj", "out_proj", "dense", "dense_4h_to_h", "fc2", "fc_out")
# These families need at least one expert for each GPU.
EXPERTS_FOR_EACH_GPU = ("Qwen2Moe", "Qwen3Moe", "Qwen3Next", "Qwen3_5Moe", "Glm4Moe")

# vLLM limits a model to `model_max_length`, or else to the shortest of these lengths.
_LENGTH_KEYS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length"),
    *("max_target_positions", "max_sequence_length", "max_seq_length", "seq_len"),
)
# With these types of RoPE it multiplies that limit by their factor.
_STRETCHING_ROPES = ("linear", "dynamic")
# Routers lose much accuracy when quantized and save nothing. vLLM dequantizes latent attention's kv_b_proj anyway.
_UNQUANTIZED = re.compile(r".*\.(gate|router(\..*)?|shared_expert_gate|gate\.wg|kv_b_proj)\.weight")
# vLLM has no quantized form of Mamba 1's mixer.
_MIXERS = {"mamba": ".mixer.", "falcon_mamba": ".mixer.", "jamba": ".mamba."}
# vLLM ties these families' head to the embeddings, whatever the config says.
_ALWAYS_TIED = (
    *("biogpt", "bloom", "cohere", "cohere2", "cohere2_moe", "gemma2", "gemma3n_text", "lfm2", "lfm2_moe", "zamba2"),
)
# vLLM never ties these families' head, so a tied one would stay uninitialized.
_NEVER_TIED = (
    *("afmoe", "deepseek_v2", "deepseek_v3", "glm4_moe", "glm4_moe_lite", "gpt_oss", "gptj", "olmoe", "qwen3_next"),
)
# vLLM assumes that these families' head_dim is hidden_size / num_attention_heads.
_IGNORES_HEAD_DIM = ("qwen2", "qwen2_moe", "granitemoe", "granitemoe_swa", "granitemoehybrid", "granitemoeshared")
# Only a newer transformers than the serving image's knows these, and serves them with another family's class.
_NEED_REMOTE_CODE = ("exaone", "internlm3", "iquestcoder", "param2moe", "sarvam_mla", "sarvam_moe")
# Keys of the vendors' original configs that vLLM reads, with the values that transformers assumes.
_SIGMOID_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_IMPLIED: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "glm_moe_dsa"), _SIGMOID_ROUTER),
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "longcat_flash": {"mla_scale_q_lora": True, "mla_scale_kv_lora": True, "zero_expert_type": "identity"},
}
# Keys that vLLM requires, and that a config may lack since transformers does not need them.
_REQUIRED_KEYS = {
    "glm4_moe": ("head_dim",),
    "glm4_moe_lite": ("first_k_dense_replace",),
    "hy_v3": ("first_k_dense_replace", "expert_hidden_dim", "route_norm", "qk_norm"),
    "lfm2": ("block_dim", "conv_dim"),
    "mimo_v2_flash": ("hybrid_layer_pattern", "moe_layer_freq", "layernorm_epsilon", "swa_head_dim"),
    "minimax_m2": ("rotary_dim", "scoring_func", "use_routing_bias"),
}


@cache
def architectures() -> frozenset[str]:
    """Returns the names of transformers' causal language models that vLLM serves."""
    return frozenset(Path(__file__).with_name("vllm.txt").read_text().split())


def stays_unquantized(name: str, model_type: str) -> bool:
    return bool(_UNQUANTIZED.fullmatch(name)) or (model_type in _MIXERS and _MIXERS[model_type] in name)


def incompatibility(config: ModelConfig, has_own_head: bool) -> str | None:
    """Returns why vLLM would fail on this config or compute something else, or None if it would not."""
    model_type, hidden, heads, head_size = config.model_type, config.size("hidden_size"), config.heads, config.head_size
    if model_type in _NEED_REMOTE_CODE:
        return f"vLLM knows the model_type {model_type} only with remote code"
    if has_own_head and model_type in _ALWAYS_TIED:
        return f"vLLM ties the head of a {model_type} to its embeddings, and this one has a head of its own"
    if not has_own_head and model_type in _NEVER_TIED:
        return f"vLLM needs a {model_type} to have a head of its own, and this one's is tied to its embeddings"
    if model_type in _IGNORES_HEAD_DIM and head_size != hidden // heads:
        return (
            f"vLLM takes the head_dim of a {model_type} to be hidden_size / num_attention_heads ({hidden // heads}), "
            f"and config.json gives {head_size}"
        )
    if missing := [key for key in _REQUIRED_KEYS.get(model_type, ()) if key not in config.document]:
        return f"vLLM needs {' and '.join(missing)} in the config.json of a {model_type}, as in the vendor's original"
    return None


def overrides(document: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings to override so that vLLM computes what transformers does."""
    kind = str(document.get("model_type"))
    is_leftover = kind in DECODERS and kind not in SLIDING_WINDOW and document.get("sliding_window")
    implied = {key: value for key, value in _IMPLIED.get(kind, {}).items() if document.get(key) != value}
    return implied | ({"sliding_window": None} if is_leftover else {})


def stated_context(document: dict[str, Any], context: int) -> int:
    """Returns the length at which vLLM caps a model, or 0 if that is not below `context`, the model's own."""
    settings = text_settings(document)
    lengths = {key: settings[key] for key in _LENGTH_KEYS if type(settings.get(key)) in (int, float)}
    cap = lengths.get("model_max_length") or min(lengths.values(), default=context)
    rope = settings.get("rope_scaling") or settings.get("rope_parameters")
    is_stretched = isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) in _STRETCHING_ROPES
    if is_stretched and "gemma3" not in str(document.get("model_type")):
        cap *= (rope or {}).get("factor") or 1
    return max(1, int(cap)) if lengths and (context <= 0 or cap < context) else 0
