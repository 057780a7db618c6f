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

# Routers and other small layers, which lose much by quantizing and save nothing.
_UNQUANTIZED = re.compile(r".*\.(gate|router(\..*)?|shared_expert_gate|gate\.wg)\.weight")
# It ties their head to the embeddings, whatever the config says.
_ALWAYS_TIED = ("gemma2",)
# It takes their heads to be hidden_size / num_attention_heads wide.
_NO_OWN_HEAD_SIZE = ("qwen2", "qwen2_moe")


@cache
def architectures() -> frozenset[str]:
    """Those of transformers' causal language models that it serves."""
    return frozenset(Path(__file__).with_name("vllm.txt").read_text().split())


def stays_unquantized(name: str, model_type: str) -> bool:
    return bool(_UNQUANTIZED.fullmatch(name))


def obstacle(config: Config, has_own_head: bool) -> str | None:
    """Why it would fail on a config of an architecture that it has, or compute something else."""
    model_type, hidden, heads, head_size = config.model_type, config.size("hidden_size"), config.heads, config.head_size
    if has_own_head and model_type in _ALWAYS_TIED:
        return f"vLLM ties the head of a {model_type} to its embeddings, and this one has a head of its own"
    if model_type in _NO_OWN_HEAD_SIZE and head_size != hidden // heads:
        return (
            f"vLLM takes the head_dim of a {model_type} to be hidden_size / num_attention_heads ({hidden // heads}), "
            f"and config.json gives {head_size}"
        )
    return None


def overrides(document: dict[str, Any]) -> dict[str, Any]:
    """The settings to change, so that it computes what transformers does."""
    kind = document.get("model_type")
    is_stray = kind in DECODERS and kind not in SLIDING and document.get("sliding_window")
    return {"sliding_window": None} if is_stray else {}
