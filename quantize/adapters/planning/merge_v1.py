"""Detects adapters that merge version 1 merged wrongly, so that their old artifacts are not reused.

Version 1 applied every adapter tensor whose name matched a weight of the base, whatever the config targeted, and wrote
any change of a tied head or embedding into both. In a multimodal model it dropped those that matched none. An adapter
that version 1 refused has no artifact, so any result is right for such an adapter.
"""

import re

from quantize.adapters.changes import LoraDelta
from quantize.adapters.config import AdapterConfig
from quantize.adapters.planning.base_modules import BaseModules
from quantize.adapters.planning.full_copies import FullCopies
from quantize.adapters.planning.tied_pair import TiedPair


def used_other_tensors(base: BaseModules, applied: list[str], left_out: list[str]) -> bool:
    """Returns whether version 1 skipped a tensor that is now `applied`, or applied one that is now `left_out`."""

    def v1_applied(key: str) -> bool:
        name = re.sub(r"\.lora_.*", ".weight", key.removeprefix("base_model.model."))
        return base.names.canonical(re.sub(r"\.(base_layer|modules_to_save(\.default)?)(?=\.)", "", name)) is not None

    return not all(map(v1_applied, applied)) or any(map(v1_applied, left_out))


def computed_another_delta(delta: LoraDelta, v1_scale: float) -> bool:
    """Returns whether version 1 computed another delta.

    It ignored transposed and grouped experts, and matched alpha_pattern against the names in the adapter's file.
    """
    has_other_layout = delta.experts > 1 and (delta.transposed or delta.grouped)
    return has_other_layout or delta.scale != v1_scale


def tied_differently(settings: AdapterConfig, pair: TiedPair, copies: FullCopies, loras: int, same_delta: bool) -> bool:
    """Returns whether version 1 gave the tied embeddings and head other values.

    `loras` counts the LoRA layers on the two, and `same_delta` says whether both get the same delta.
    """
    v1_initials = {name: tensor for name, tensor in (copies.loaded | copies.saved).items() if name in pair.names}
    listed = tuple(settings.names("modules_to_save"))
    is_saved = any(name.removesuffix(".weight").endswith(listed) for name in v1_initials)
    stayed_tied = settings.flag("ensure_weight_tying") or not is_saved
    if stayed_tied and len(v1_initials) == 1:
        v1_initials = dict.fromkeys(pair.names, *v1_initials.values())
    initials = copies.tied_initials(pair.names, pair.shares_copy)
    return v1_initials != initials or (stayed_tied and loras > 0 and not (loras == 1 and same_delta))
