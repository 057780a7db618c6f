"""A model's shape: everything that vLLM reads of it, but for the values of its weights.

Models with the same config share what vLLM compiles. Those with the same shape can also take turns in a running vLLM.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

from quantize.architectures.families import DECODERS, UNMERGED_LORA
from quantize.architectures.prequantized import is_profile_format, without_sparsity

# Fine-tunes differ in these keys, which change nothing that vLLM computes for the families in Slipway's table.
_INERT_KEYS = (
    *("_name_or_path", "transformers_version", "use_cache", "auto_map", "initializer_range", "attention_dropout"),
    *("gradient_checkpointing", "unsloth_version", "unsloth_fixed"),
)
# Slipway sends vLLM token ids, and the ids that end a reply. A key that is absent would take its family's default.
_NO_SPECIAL_TOKENS = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
# A swap of weights can be proved for these families. `serving.engines.vllm.plugin` says how.
_SWAPPABLE = UNMERGED_LORA

# A stored tensor's name, dtype and sizes.
TensorHeader = tuple[str, str, Sequence[int]]


def is_normalized(document: dict[str, Any]) -> bool:
    """Returns whether `vllm_config` leaves out what tells this model from other fine-tunes of its base."""
    return document.get("model_type") in DECODERS


def vllm_config(document: dict[str, Any]) -> dict[str, Any]:
    """Returns the config.json that vLLM is given for an artifact's. vLLM's own cache keys cover all of it."""
    if quantization := document.get("quantization_config"):
        document = document | {"quantization_config": without_sparsity(quantization)}
    if not is_normalized(document):
        return document
    return {key: document[key] for key in sorted(document) if key not in _INERT_KEYS} | _NO_SPECIAL_TOKENS


def config_digest(document: dict[str, Any]) -> str:
    return _digest(vllm_config(document))


def weights_digest(document: dict[str, Any], tensors: Iterable[TensorHeader]) -> str | None:
    """Hashes the config and the tensors' headers. Returns None for a model whose weights cannot be swapped."""
    quantization = document.get("quantization_config")
    if document.get("model_type") not in _SWAPPABLE or (quantization and not is_profile_format(quantization)):
        return None
    return _digest([vllm_config(document), sorted((name, dtype, list(sizes)) for name, dtype, sizes in tensors)])


def tokenizer_digest(backend: str, special_tokens: dict[str, str]) -> str:
    """Hashes what vLLM uses of a tokenizer: the text of each token, to find stop words, and the end-of-text token."""
    document = json.loads(backend)
    return _digest(
        [document["model"]["vocab"], document["added_tokens"], document["decoder"], special_tokens.get("eos_token")]
    )


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
