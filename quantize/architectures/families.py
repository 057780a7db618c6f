"""The model families that Slipway knows without transformers, with transformers' defaults for each."""

from dataclasses import dataclass
from typing import Any

_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "max_position_embeddings", "tie_word_embeddings"),
)


@dataclass(frozen=True)
class Family:
    # The prefix of the family's class names.
    stem: str
    # transformers' defaults for keys that config.json lacks. None means derived from the other sizes.
    defaults: dict[str, Any]


def _family(stem: str, *sizes: int | None, **more: int) -> Family:
    return Family(stem, dict(zip(_SIZES, sizes, strict=True)) | more)


DECODERS = {
    "llama": _family("Llama", 32000, 4096, 11008, 32, 32, None, None, 2048, False),
    "mistral": _family("Mistral", 32000, 4096, 14336, 32, 32, 8, None, 131072, False),
    "mixtral": _family("Mixtral", 32000, 4096, 14336, 32, 32, 8, None, 131072, False, num_local_experts=8),
    "qwen2": _family("Qwen2", 151936, 4096, 22016, 32, 32, 32, None, 32768, False),
    "qwen3": _family("Qwen3", 151936, 4096, 22016, 32, 32, 32, 128, 32768, False),
    "qwen3_moe": _family(
        "Qwen3Moe", 151936, 2048, 6144, 24, 32, 4, None, 32768, False,
        num_local_experts=128, moe_intermediate_size=768, decoder_sparse_step=1,
    ),
    "gemma": _family("Gemma", 256000, 3072, 24576, 28, 16, 16, 256, 8192, True),
    "gemma2": _family("Gemma2", 256000, 2304, 9216, 26, 8, 4, 256, 8192, True),
    "gemma3_text": _family("Gemma3", 262208, 2304, 9216, 26, 8, 4, 256, 131072, True),
    "phi3": _family("Phi3", 32064, 3072, 8192, 32, 32, None, None, 4096, False),
    "gpt2": _family("GPT2", 50257, 768, None, 12, 12, None, None, 1024, True),
}  # fmt: skip
# Both the embedded engine and vLLM apply a LoRA to these families without merging it.
UNMERGED_LORA = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3")
# Encoders can only be reward models. Each model_type maps to the prefix of its tensors' names.
ENCODERS = {
    "bert": "bert",
    "roberta": "roberta",
    "xlm-roberta": "roberta",
    "distilbert": "distilbert",
    "electra": "electra",
    "deberta-v2": "deberta",
    "modernbert": "model",
}

# These families' classifiers score a text at its end-of-text token, and fail on a text that has none.
SCORED_AT_EOS = ("bart", "bigbird_pegasus", "mbart", "mt5", "mvp", "plbart", "t5", "umt5")

# These families obey `sliding_window`. In the others it is a leftover that transformers' forward pass ignores.
SLIDING_WINDOW = ("mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma2", "gemma3_text", "phi3")

# A multimodal model's config sets these for its language model.
SHARED_WITH_WRAPPER = ("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings")
# Other names that configs use for transformers' standard keys.
KEY_ALIASES = {
    "hidden_size": ("n_embd", "dim"),
    "num_hidden_layers": ("n_layer", "n_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "max_position_embeddings": ("n_positions",),
    "num_local_experts": ("num_experts", "n_routed_experts", "moe_num_experts"),
}


def built_in_class(model_type: str, reward: bool) -> str:
    stem = DECODERS[model_type].stem
    if reward:
        return f"{stem}{'Text' if stem == 'Gemma3' else ''}ForSequenceClassification"
    return "GPT2LMHeadModel" if stem == "GPT2" else f"{stem}ForCausalLM"


def text_settings(document: dict[str, Any]) -> dict[str, Any]:
    """Returns a config's settings, with those of its language model on top where that is nested in it."""
    nested = document.get("text_config")
    return document | nested if isinstance(nested, dict) else document


def max_context(document: dict[str, Any]) -> int | None:
    settings = text_settings(document)
    keys = ("max_position_embeddings", *KEY_ALIASES["max_position_embeddings"], "max_seq_len")
    return next((settings[key] for key in keys if type(settings.get(key)) is int and settings[key] > 0), None)
