"""Finds numbers in a config that a model cannot compute with. This runs in the introspection worker.

The dry run has no weights, so it produces no NaN, and transformers' errors seldom name the key at fault.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from transformers import CONFIG_MAPPING
from transformers.activations import ACT2FN
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from quantize.formats.tensors import brief
from submission.errors import RefusedError

# Settings that a model divides by, or raises to a power.
_POSITIVE = re.compile(
    r"(.*_)?(theta|softcapping)|((low|high)_freq_|short_|long_)?factor|logits_scaling|attention_multiplier"
)
_NOT_NEGATIVE = re.compile(r"(.*_)?(eps|epsilon|sliding_window)")
_MAY_BE_INFINITE = re.compile(r"max|limit|clip")
_FLOAT32 = torch.finfo(torch.float32)
_MAX_SUSPECTS = 3


def check_numbers(config: Any) -> None:
    """Raises if a setting is out of range. A family's defaults are exempt, since some use 0 to disable a feature."""
    changed = {key: value for key, value in config.to_dict().items() if value != getattr(type(config), key, None)}
    for path, key, value in _flatten(changed):
        if type(value) in (int, float) and not _is_usable(key, value):
            raise RefusedError(
                f"config.json gives {brief(path)} as {brief(value)}, which would make the model's replies noise."
            )


def check_rotary_tables(model: Any) -> None:
    """Computes RoPE's frequencies for real. They are small, and depend on many settings together."""
    for module in (each for each in model.modules() if type(each).__name__.endswith("RotaryEmbedding")):
        numbers = []
        with suppress(AttributeError, TypeError):  # a few families make theirs from more than a config
            real = type(module)(module.config)
            scales = (value for name, value in vars(real).items() if name.endswith("attention_scaling"))
            numbers = [*real.buffers(), *map(torch.tensor, scales)]
        if not all(each.isfinite().all() for each in numbers):
            raise RefusedError(
                "config.json has rope_parameters (or rope_scaling) that give positions no finite encoding, which would "
                "make the model's replies noise."
            )


def remedy_for(document: dict[str, Any]) -> str:
    """Returns advice for a config that fails, naming the settings that are most likely at fault."""
    name = document.get("model_type")
    kind = CONFIG_MAPPING[name] if isinstance(name, str) and name in CONFIG_MAPPING else None
    suspects = [
        f"{brief(path)} is {brief(value)}"
        for path, key, value in _flatten(document)
        if _is_suspect(path, key, value, getattr(kind, key, None))
    ]
    if not suspects:
        return "Correct it, or copy it from the base model."
    return f"There, {' and '.join(suspects[:_MAX_SUSPECTS])}. Correct that, or copy the file from the base model."


def _is_usable(key: str, value: float) -> bool:
    if isinstance(value, float) and math.isnan(value):
        return False
    if abs(value) > _FLOAT32.max and not _MAY_BE_INFINITE.search(key):
        return False
    if _POSITIVE.fullmatch(key):
        return bool(value >= _FLOAT32.tiny)
    return value >= 0 or not _NOT_NEGATIVE.fullmatch(key)


def _is_suspect(path: str, key: str, value: Any, default: Any) -> bool:
    if isinstance(value, list):
        return False
    is_in_rope = path.startswith(("rope_parameters.", "rope_scaling."))
    if is_in_rope and key in ("rope_type", "type"):
        return value not in ("default", *ROPE_INIT_FUNCTIONS)
    if isinstance(default, str) and default in ACT2FN:
        return value not in list(ACT2FN)
    is_number = type(value) in (int, float) and abs(value) <= _FLOAT32.max
    if key.endswith(("dropout", "pdrop")):
        return not (is_number and 0 <= value <= 1)
    if key.endswith("token_id") or (is_in_rope and isinstance(value, bool)):
        return False
    needs_positive = is_in_rope or (type(default) in (int, float) and default > 0)
    is_sized = key == "sliding_window" and value is not None
    return (needs_positive or is_sized) and not (is_number and value > 0)


def _flatten(node: Any, path: str = "", key: str = "") -> Iterator[tuple[str, str, Any]]:
    """Yields the dotted path, the key and the value of each setting. RoPE's lists of factors are unpacked."""
    if isinstance(node, dict):
        for name, value in node.items():
            yield from _flatten(value, f"{path}.{name}" if path else str(name), str(name))
    elif isinstance(node, list) and key.endswith("_factor"):
        for value in node:
            yield from _flatten(value, path, key)
    else:
        yield path, key, node
