"""Where vLLM 0.32, the serving image's, differs from transformers. `make test-vllm` holds this to the real one."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from quantize.architectures.config import Config
from quantize.architectures.families import DECODERS, SLIDING

# The layers that it splits by columns. Those that feed them are split by rows, at the same places.
SPLIT_LAYERS = ("o_proj", "down_proj", "w2", "c_proj", "out_proj", "dense", "dense_4h_to_h", "fc2", "fc_out")
# It wants an expert for each GPU.
EXPERTS_FOR_EACH_GPU = ("Qwen2Moe", "Qwen3Moe", "Qwen3Next", "Qwen3_5Moe", "Glm4Moe")

# Routers, which lose much by quantizing and save nothing; and the layer of latent attention that it dequantizes anyway.
_UNQUANTIZED = re.compile(r".*\.(gate|router(\..*)?|shared_expert_gate|gate\.wg|kv_b_proj)\.weight")
# It has no quantized form of the first Mamba's mixer.
_MIXERS = {"mamba": ".mixer.", "falcon_mamba": ".mixer.", "jamba": ".mamba."}
# It ties their head to the embeddings, whatever the config says.
_ALWAYS_TIED = (
    *("biogpt", "bloom", "cohere", "cohere2", "cohere2_moe", "gemma2", "gemma3n_text", "lfm2", "lfm2_moe", "zamba2"),
)
# And these it never ties, so that their head would stay empty.
_NEVER_TIED = (
    "afmoe",
    "deepseek_v2",
    "deepseek_v3",
    "glm4_moe",
    "glm4_moe_lite",
    "gpt_oss",
    "gptj",
    "olmoe",
    "qwen3_next",
)
# It takes their heads to be hidden_size / num_attention_heads wide.
_NO_OWN_HEAD_SIZE = ("qwen2", "qwen2_moe", "granitemoe", "granitemoe_swa", "granitemoehybrid", "granitemoeshared")
# transformers serves these with another family's class, but only since a later version than the image has.
_UNKNOWN = ("exaone", "internlm3", "iquestcoder", "param2moe", "sarvam_mla", "sarvam_moe")
# Keys of the makers' own configs that it reads, with the values that transformers takes for granted.
_SIGMOID_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_IMPLIED: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "glm_moe_dsa"), _SIGMOID_ROUTER),
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "longcat_flash": {"mla_scale_q_lora": True, "mla_scale_kv_lora": True, "zero_expert_type": "identity"},
}
# More such keys, which a config may lack since transformers gets by without them.
_NEEDED = {
    "glm4_moe": ("head_dim",),
    "glm4_moe_lite": ("first_k_dense_replace",),
    "hy_v3": ("first_k_dense_replace", "expert_hidden_dim", "route_norm", "qk_norm"),
    "lfm2": ("block_dim", "conv_dim"),
    "mimo_v2_flash": ("hybrid_layer_pattern", "moe_layer_freq", "layernorm_epsilon", "swa_head_dim"),
    "minimax_m2": ("rotary_dim", "scoring_func", "use_routing_bias"),
}


@cache
def architectures() -> frozenset[str]:
    """Those of transformers' causal language models that it serves."""
    return frozenset(Path(__file__).with_name("vllm.txt").read_text().split())


def stays_unquantized(name: str, model_type: str) -> bool:
    return bool(_UNQUANTIZED.fullmatch(name)) or (model_type in _MIXERS and _MIXERS[model_type] in name)


def obstacle(config: Config, has_own_head: bool) -> str | None:
    """Why it would fail on a config of an architecture that it has, or compute something else."""
    model_type, hidden, heads, head_size = config.model_type, config.size("hidden_size"), config.heads, config.head_size
    if model_type in _UNKNOWN:
        return f"vLLM knows the model_type {model_type} only with remote code"
    if has_own_head and model_type in _ALWAYS_TIED:
        return f"vLLM ties the head of a {model_type} to its embeddings, and this one has a head of its own"
    if not has_own_head and model_type in _NEVER_TIED:
        return f"vLLM needs a {model_type} to have a head of its own, and this one's is tied to its embeddings"
    if model_type in _NO_OWN_HEAD_SIZE and head_size != hidden // heads:
        return (
            f"vLLM takes the head_dim of a {model_type} to be hidden_size / num_attention_heads ({hidden // heads}), "
            f"and config.json gives {head_size}"
        )
    if missing := [key for key in _NEEDED.get(model_type, ()) if key not in config.document]:
        return f"vLLM needs {' and '.join(missing)} in the config.json of a {model_type}, as in its makers' own"
    return None


def overrides(document: dict[str, Any]) -> dict[str, Any]:
    """The settings to change, so that it computes what transformers does."""
    kind = str(document.get("model_type"))
    is_stray = kind in DECODERS and kind not in SLIDING and document.get("sliding_window")
    implied = {key: value for key, value in _IMPLIED.get(kind, {}).items() if document.get(key) != value}
    return implied | ({"sliding_window": None} if is_stray else {})
