"""A tiny random model of any family that transformers has, made by shrinking its default config."""

import torch
import transformers
from safetensors.torch import save_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from quantize.architectures.vllm import architectures
from tests.support.checkpoints import VOCABULARY, edited_json, load_tensors, save_tokenizer

LAYERS = 4
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    2048: "max_position_embeddings n_positions max_seq_len",
    256: "intermediate_size ffn_dim ffn_hidden_size d_inner n_inner dense_intermediate_size intermediate_size_mlp "
    "mamba_d_ssm shared_intermediate_size prefix_dense_intermediate_size",
    128: "hidden_size n_embd d_model word_embed_proj_dim lru_width embedding_size moe_intermediate_size "
    "shared_expert_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size",
    64: "q_lora_rank kv_lora_rank global_head_dim mamba_d_head mamba_head_dim",
    32: "head_dim kv_channels v_head_dim qk_nope_head_dim qk_rope_head_dim linear_key_head_dim linear_value_head_dim "
    "hidden_size_per_layer_input linear_head_dim index_head_dim swa_head_dim laurel_rank",
    16: "rotary_dim mamba_d_state ssm_state_size state_size chunk_size mamba_chunk_size",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts num_experts_per_token linear_num_key_heads",
    1: "n_group topk_group first_k_dense_replace mamba_n_groups n_groups num_dense_layers",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}
_SHRUNK = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_SHRUNK |= dict.fromkeys(
    (
        *("num_attention_heads", "n_head", "n_heads", "num_heads", "num_key_value_heads", "linear_num_value_heads"),
        *("mamba_n_heads", "mamba_num_heads", "linear_num_heads", "index_n_heads", "swa_num_attention_heads"),
    ),
    4,
)
# Where that does not give a model, or gives one without what sets the family apart.
_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1}
_HYBRID = ["linear_attention", "full_attention"] * 2
_FIRST_DENSE = {"first_k_dense_replace": 1, "mlp_layer_types": ["dense", *["sparse"] * 3]}
_OWN = {
    "axk1": _FIRST_DENSE,
    "bailing_hybrid": {"num_expert_group": 1},
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 10000.0, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 128, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": _EXPERTS | {"n_group": 1, "topk_group": 1},
    "dots1": _EXPERTS,
    "ergo": {"first_dense_intermediate_size": 256},
    "falcon": {"num_kv_heads": 1, "ffn_hidden_size": 512},
    "gemma3n_text": {"intermediate_size": 256},
    "glm4_moe": {"head_dim": 32},
    "glm4_moe_lite": _FIRST_DENSE,
    "gpt_bigcode": {"num_key_value_heads": 1},
    "gpt_oss": {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hy_v3": _FIRST_DENSE | {"expert_hidden_dim": 128, "route_norm": True, "qk_norm": True},
    "inkling_text": {"swa_num_key_value_heads": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_dt_rank": 32},
    "lfm2": {"block_dim": 128, "conv_dim": 128, "layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": {"num_experts_per_tok": 1},
    "mamba2": {"num_heads": 8},
    "mellum": {"num_nextn_predict_layers": 0},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 96},
    "minimax_m2": {"rotary_dim": 16, "scoring_func": "sigmoid", "use_routing_bias": True},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32}
    | {"indexer_budget": 128, "indexer_compress_ratio": 4, "hc_lowrank": 32, "output_gate_type": "sigmoid"},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(family, **changes):
    usual = transformers.AutoConfig.for_model(family).to_dict()
    layers = next((usual[key] for key in _SIZES[LAYERS].split() if key in usual), None)
    given = {key for key, value in usual.items() if value is not None or key in ("head_dim", "num_key_value_heads")}
    settings = {key: size for key, size in _SHRUNK.items() if key in given}
    settings |= {key: _each_kind(value) for key, value in usual.items() if type(value) is list and len(value) == layers}
    settings |= {"sliding_window": 16} if usual.get("sliding_window") else {}
    settings |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "initializer_range": 0.05}
    return transformers.AutoConfig.for_model(family, **settings | _OWN.get(family, {}) | changes)


def _each_kind(per_layer):
    kinds = list(dict.fromkeys(per_layer))[:LAYERS]
    return [kinds[0]] * (LAYERS - len(kinds)) + kinds


def tiny_model(config, dtype=torch.bfloat16, auto_class=transformers.AutoModelForCausalLM):
    """A new model's biases are all 0 and its norms all 1, which would hide a mix-up, so they are varied."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = auto_class.from_config(config, dtype=torch.float32)
        for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
            vector += 0.05 * torch.randn_like(vector)
    return model.to(dtype).eval()


def tiny_family(folder, family, *, as_running=False, **changes):
    """`as_running` saves it under the names that it has in memory, with its experts fused."""
    tiny_model(tiny_config(family, **changes)).save_pretrained(folder, save_original_format=not as_running)
    return save_tokenizer(folder)


def vllm_families():
    """The `model_type` of each language model that the serving image has."""
    listed = architectures()
    kinds = [kind for kind, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if name in listed and kind != "gpt-sw3"]
    return [kind for kind in kinds if f"{kind}_text" not in kinds]


def with_plain_experts(quantized, plain):
    """vLLM's CPU build has no kernel for quantized experts. This leaves only those as they are in `plain`."""
    tensors = {name: tensor for name, tensor in load_tensors(quantized).items() if ".experts." not in name}
    experts = {name: tensor for name, tensor in load_tensors(plain).items() if ".experts." in name}
    if experts:
        for path in quantized.glob("model*.safetensors*"):
            path.unlink()
        save_file(tensors | experts, quantized / "model.safetensors")
        with edited_json(quantized / "config.json") as config:
            settings = config["quantization_config"]
            settings["config_groups"].pop("group_1", None)
            settings |= {"format": "int-quantized", "ignore": [*settings["ignore"], r"re:.*\.experts(\..*)?$"]}
    return quantized
