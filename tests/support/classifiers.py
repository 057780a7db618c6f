"""A tiny random sequence classifier of any family that transformers has."""

import torch
import transformers
from tokenizers import Tokenizer, processors
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from tests.support.checkpoints import SPECIAL_TOKENS, VOCABULARY, save_tokenizer
from tests.support.families import tiny_config, tiny_model

# gpt-sw3 is only another name for GPT-2.
FAMILIES = [name for name in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES if name != "gpt-sw3"]

_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_VISION |= {"image_size": 28, "patch_size": 14}
_QWEN_VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
_BART = {f"{half}_{key}": size for half in ("encoder", "decoder") for key, size in (("layers", 2), ("ffn_dim", 64))}
_BART |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "init_std": 0.05}
_T5 = {"d_ff": 64, "d_kv": 32, "num_decoder_layers": 2, "decoder_start_token_id": 0}
_COMPASS_ROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [6, 6, 4]}
_LAYOUT = {"hidden_size": 96, "coordinate_size": 16, "shape_size": 16}
_OWN = {
    **dict.fromkeys(("bart", "bigbird_pegasus", "mbart", "mvp", "plbart"), _BART),
    **dict.fromkeys(("t5", "mt5", "umt5"), _T5),
    "canine": {"num_hash_buckets": 2048},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _COMPASS_ROPE}},
    "ctrl": {"dff": 64},
    "deberta": {"pooler_hidden_size": 128},
    "deberta-v2": {"pooler_hidden_size": 128, "conv_kernel_size": 3, "relative_attention": True},
    "esm": {"vocab_size": VOCABULARY, "mask_token_id": 3},
    "flaubert": {"emb_dim": 128, "pad_index": 0},
    "funnel": {"block_sizes": [1, 1], "d_head": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "layoutlmv3": _LAYOUT,
    "lilt": {"hidden_size": 96},
    "longformer": {"attention_window": 8},
    "luke": {"entity_vocab_size": 8},
    "mistral4": {"head_dim": 64},
    "mobilebert": {"true_hidden_size": 128},
    "perceiver": {"d_latents": 64, "num_latents": 8, "num_self_attends_per_block": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4},
    "roc_bert": {"pronunciation_vocab_size": 8, "shape_vocab_size": 8},
    "xlm": {"emb_dim": 128, "pad_index": 0},
    "xlnet": {"d_head": 32},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
        "attention_head_dim": 64,
        "attention_hidden_size": 256,
    },
}


def classifier_config(family, pad=0):
    """In a nested config only the language model's part names the pad token, as trainers leave it."""

    def text(kind):
        return tiny_config(kind, pad_token_id=pad).to_dict()

    nested = {
        "gemma3": lambda: {"text_config": text("gemma3_text"), "vision_config": _VISION, "mm_tokens_per_image": 4},
        "modernvbert": lambda: {"text_config": text("modernbert"), "vision_config": _VISION},
        "ultravbert": lambda: {"text_config": text("ultrabert"), "vision_config": _VISION},
        "qwen3_5": lambda: {"text_config": text("qwen3_5_text"), "vision_config": _QWEN_VISION},
        "qwen4": lambda: {"text_config": text("qwen4_text"), "vision_config": _QWEN_VISION},
        "t5gemma": lambda: (
            {"encoder": text("t5_gemma_module"), "decoder": text("t5_gemma_module")} | {"vocab_size": VOCABULARY}
        ),
        "t5gemma2": lambda: {
            "encoder": {"text_config": text("t5gemma2_text"), "vision_config": _VISION, "mm_tokens_per_image": 4},
            "decoder": text("t5gemma2_decoder"),
        },
    }
    if family in nested:
        return transformers.AutoConfig.for_model(family, num_labels=1, **nested[family]())
    return tiny_config(family, num_labels=1, pad_token_id=pad, **_OWN.get(family, {}))


def tiny_reward_model(folder, family, pad=0, *, closes=True):
    """With `closes`, its tokenizer ends each text with the end-of-text token, as those of encoders do."""
    config = classifier_config(family, pad)
    tiny_model(config, torch.float32, transformers.AutoModelForSequenceClassification).save_pretrained(folder)
    save_tokenizer(folder)
    if closes:
        tokenizer, end = Tokenizer.from_file(str(folder / "tokenizer.json")), SPECIAL_TOKENS[2]
        tokenizer.post_processor = processors.TemplateProcessing(single=f"$A {end}", special_tokens=[(end, 2)])
        tokenizer.save(str(folder / "tokenizer.json"))
    return folder
