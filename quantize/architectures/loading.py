"""A config as transformers gets it, both in preflight's trial and in the predictor. This imports torch."""

import json
from inspect import signature
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoConfig

from submission.disk import writing_to

# Left on after training, these make a forward pass return, or fail for lack of, what serving has no use for.
_SWITCHES = {
    "output_router_logits": False,
    "output_attentions": False,
    "output_hidden_states": False,
    "return_dict": True,
}
# These choose code, which can even be fetched from the Hub.
_UNHEEDED = ("quantization_config", "attn_implementation", "experts_implementation", "auto_map", "configuration_files")
# Left over from another family, these do nothing in a forward pass, but would shorten the cache.
_OF_THE_CACHE = ("sliding_window", "attention_chunk_size", "layer_types")


def settled_config(document: dict[str, Any]) -> Any:
    kept = {key: _SWITCHES.get(key, value) for key, value in document.items() if key.lstrip("_") not in _UNHEEDED}
    kind = type(config := _auto_config(kept))
    strays = [key for key in _OF_THE_CACHE if key in kept and not hasattr(kind, key) and key not in kind.attribute_map]
    if not strays:
        return config
    # Some configs work such a setting out themselves, and their model does read it.
    bare = _auto_config({key: value for key, value in kept.items() if key not in strays})
    strays = [key for key in strays if getattr(bare, key, None) is None]
    return _auto_config({key: value for key, value in kept.items() if key not in strays})


def _auto_config(document: dict[str, Any]) -> Any:
    """From a file, since the class can depend on more than `model_type`."""
    with TemporaryDirectory(prefix="slipway-") as folder:
        with writing_to(Path(folder).parent):
            Path(folder, "config.json").write_text(json.dumps(document))
        return AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=False)


def attention_for(config: Any) -> dict[str, str]:
    """Only the eager attention applies Gemma 2's soft cap."""
    return {"attn_implementation": "eager"} if getattr(config, "attn_logit_softcapping", None) else {}


def cache_argument(model: Any) -> str:
    """The name under which `forward` takes a cache and gives it back, which transformers 5 changes along the way."""
    parameters = signature(model.forward).parameters
    return next((name for name in ("cache", "cache_params") if name in parameters), "past_key_values")
