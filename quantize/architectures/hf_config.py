"""Prepares a config for transformers, in preflight's dry run and in the engine. This module imports torch."""

import json
from inspect import signature
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoConfig

from submission.disk import raising_disk_full_error

# Training can leave other values here, which make a forward pass fail or return outputs that serving never uses.
_FORCED = {
    "output_router_logits": False,
    "output_attentions": False,
    "output_hidden_states": False,
    "return_dict": True,
}
# These keys select code, which transformers could even fetch from the Hub.
_DROPPED = ("quantization_config", "attn_implementation", "experts_implementation", "auto_map", "configuration_files")
# Left over from another family, these do nothing in a forward pass, but would shorten the cache.
_CACHE_KEYS = ("sliding_window", "attention_chunk_size", "layer_types")


def inference_config(document: dict[str, Any]) -> Any:
    """Returns transformers' config object, without the settings that are unsafe or wrong for inference."""
    kept = {key: _FORCED.get(key, value) for key, value in document.items() if key.lstrip("_") not in _DROPPED}
    kind = type(config := _auto_config(kept))
    unused = [key for key in _CACHE_KEYS if key in kept and not hasattr(kind, key) and key not in kind.attribute_map]
    if not unused:
        return config
    # Some configs work such a setting out themselves, and their model does read it.
    bare = _auto_config({key: value for key, value in kept.items() if key not in unused})
    unused = [key for key in unused if getattr(bare, key, None) is None]
    return _auto_config({key: value for key, value in kept.items() if key not in unused})


def _auto_config(document: dict[str, Any]) -> Any:
    """Loads the config from a file, since its class can depend on more than `model_type`."""
    with TemporaryDirectory(prefix="slipway-") as folder:
        with raising_disk_full_error(Path(folder).parent):
            Path(folder, "config.json").write_text(json.dumps(document))
        return AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=False)


def attention_kwargs(config: Any) -> dict[str, str]:
    """Returns the keyword that selects the attention. Only eager attention applies Gemma 2's soft cap."""
    return {"attn_implementation": "eager"} if getattr(config, "attn_logit_softcapping", None) else {}


def cache_argument(model: Any) -> str:
    """Returns the name under which `forward` takes and returns its cache, which varies within transformers 5."""
    parameters = signature(model.forward).parameters
    return next((name for name in ("cache", "cache_params") if name in parameters), "past_key_values")
