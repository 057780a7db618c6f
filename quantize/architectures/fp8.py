"""The tensors expected of a checkpoint whose `quant_method` is `fp8`. Only the stored dtypes show which are FP8."""

import math
from dataclasses import replace
from itertools import combinations

from quantize.architectures.config import ModelConfig
from quantize.architectures.description import Slot
from quantize.formats.tensors import Shape, Tensor, brief, brief_list, parse_shape

_FP8 = "F8_E4M3"


def fp8_slots(config: ModelConfig, wanted: dict[str, Slot], found: dict[str, Tensor]) -> dict[str, Slot]:
    """Returns `wanted` with the FP8 dtype and the scale tensors for each weight that is stored in FP8."""
    given = config.quantization.get("weight_block_size")
    block = parse_shape(given)
    if given is not None and not (block and len(block) == 2 and all(block)):
        raise config.refusal(f"gives weight_block_size as {brief(given)}, not two whole numbers. Correct it")
    slots, plain, skipped = dict(wanted), [], _skipped_modules(config)
    for name, slot in wanted.items():
        if name not in found or not (name.endswith(".weight") and len(slot.shape) == 2):
            continue
        if found[name].dtype == _FP8:
            slots[name] = replace(slot, dtype=_FP8)
            slots |= {each.name: each for each in _scale_slots(config, slot, block, found)}
        elif slot.linear and not _is_skipped(skipped, slot):
            plain.append(name)
    if plain:
        raise config.refusal(
            f"says that the weights are FP8, but {brief_list(plain)} is not, and modules_to_not_convert does not "
            "list it. Correct the quantization_config"
        )
    return slots


def _scale_slots(config: ModelConfig, weight: Slot, block: Shape | None, found: dict[str, Tensor]) -> list[Slot]:
    def first_stored(*suffixes: str) -> str:
        names = [f"{weight.name.removesuffix('.weight')}.{ending}" for ending in suffixes]
        return next((name for name in names if name in found), names[0])

    shape = tuple(math.ceil(size / step) for size, step in zip(weight.shape, block or weight.shape, strict=True))
    slots = [Slot(first_stored("weight_scale_inv", "weight_scale"), shape, holds=0)]
    if config.quantization.get("activation_scheme") == "static":
        slots.append(Slot(first_stored("input_scale", "activation_scale"), (), holds=0))
    return slots


def _skipped_modules(config: ModelConfig) -> set[str]:
    lists = (config.quantization.get(key) for key in ("modules_to_not_convert", "ignored_layers"))
    return {name for names in lists if isinstance(names, list) for name in names if isinstance(name, str)}


def _is_skipped(skipped: set[str], slot: Slot) -> bool:
    """Returns whether a skipped name equals any run of dotted components in the name of the slot's module."""
    modules = (name.split(".")[:-1] for name in (slot.name, (slot.origin or slot).name))
    return any(".".join(words[a:b]) in skipped for words in modules for a, b in combinations(range(len(words) + 1), 2))
