"""Interprets the `quantization_config` of an already quantized checkpoint, and refuses unsupported ones."""

import re
from collections.abc import Callable
from typing import Any

from quantize.formats.tensors import brief
from submission.errors import RefusedError
from submission.spec import Role

_KEYS = ("quantization_config", "compression_config", "quantization")
_SUPPORTED_METHODS = ("compressed-tensors", "fp8")
# The lists that name modules.
_MODULE_LISTS = ("ignore", "targets", "modules_to_not_convert", "ignored_layers")
# The prefix that a multimodal model gives its language model's modules, in a name or in a pattern.
_MULTIMODAL_PREFIX = re.compile(r"(model\\?\.)?(language_model|text_model)(\\?\.model\b)?")
_PLAIN_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
SUBMIT_ORIGINAL = "Submit the repo with the original bf16, fp16 or fp32 weights"


def pop_quantization(document: dict[str, Any], role: Role, refusal: Callable[[str], RefusedError]) -> dict[str, Any]:
    """Removes the quantization_config from `document` and returns it. Returns {} for unquantized weights."""
    key = next((key for key in _KEYS if document.get(key)), None)
    if key is None:
        return {}
    settings = document.pop(key)
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if method not in _SUPPORTED_METHODS or key != _KEYS[0] or role == "reward":
        alternative = "" if role == "reward" else ", or one in compressed-tensors or FP8"
        how = f" ({brief(method)})" if method else ""
        raise refusal(f"has a {key}: the model is already quantized{how}. {SUBMIT_ORIGINAL}{alternative}")
    sparsity = settings.get("sparsity_config")
    is_sparse = isinstance(sparsity, dict) and sparsity.get("format", "dense") != "dense"
    if is_sparse or settings.get("transform_config"):
        key = "sparsity_config" if is_sparse else "transform_config"
        raise refusal(f"has a {key}, which cannot be served. {SUBMIT_ORIGINAL}")
    return without_sparsity(_strip_multimodal_prefix(settings) if "text_config" in document else settings)


def without_sparsity(settings: dict[str, Any]) -> dict[str, Any]:
    """Drops a dense `sparsity_config`. It only says that some of the stored weights are zero, but vLLM refuses it."""
    return {key: value for key, value in settings.items() if key != "sparsity_config"}


def profile_name(settings: dict[str, Any]) -> str:
    """Returns the nearest profile's name, or one in the same style such as w4a4, for validated settings."""
    groups = [group for group in _groups(settings) if group.get("weights")]
    if settings["quant_method"] == "fp8" or not groups:
        return "fp8"
    group = min(groups, key=lambda group: group["weights"].get("num_bits", 8))
    bits, inputs = group["weights"].get("num_bits", 8), group.get("input_activations")
    if group["weights"].get("type") == "float":
        return f"fp{bits}"
    return f"w{bits}a{inputs.get('num_bits', 8) if inputs else 16}"


def is_profile_format(settings: dict[str, Any]) -> bool:
    """Returns whether the weights are stored as a profile would store them: values times a row or group scale."""
    groups = _groups(settings)
    return bool(groups) and all(
        isinstance(weights := group.get("weights"), dict)
        and (group.get("format") or settings.get("format")) in _PLAIN_FORMATS
        and (weights.get("type", "int"), weights.get("num_bits", 8)) in (("int", 4), ("int", 8), ("float", 8))
        and weights.get("strategy") in ("channel", "group")
        and weights.get("symmetric", True)
        and group["targets"] in (["Linear"], [r"re:.*\.experts\..*"])
        for group in groups
    )


def _groups(settings: dict[str, Any]) -> list[dict[str, Any]]:
    groups = settings.get("config_groups")
    return [group if isinstance(group, dict) else {} for group in groups.values()] if isinstance(groups, dict) else []


def _strip_multimodal_prefix(node: Any, key: str = "") -> Any:
    """Renames the listed modules to their names in the language model alone."""
    if isinstance(node, dict):
        return {name: _strip_multimodal_prefix(value, name) for name, value in node.items()}
    if not (key in _MODULE_LISTS and isinstance(node, list)):
        return node
    renamed = (_MULTIMODAL_PREFIX.sub("model", name, count=1) if isinstance(name, str) else name for name in node)
    return ["lm_head" if name == "model.lm_head" else name for name in renamed]
