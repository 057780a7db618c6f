"""Detects adapters that merge version 1 merged wrongly, so that their old artifacts are not reused.

Version 1 applied every tensor that it could place, whatever the config targeted, and wrote any change of a tied head or
embedding into both. It dropped what it could not place in a multimodal model. An adapter that version 1 refused
has no artifact, so any result is right for such an adapter.
"""

import re

from quantize.adapters.changes import LoraDelta
from quantize.adapters.config import AdapterConfig
from quantize.adapters.planning.base_modules import BaseModules
from quantize.adapters.planning.full_copies import FullCopies
from quantize.adapters.planning.tied_pair import TiedPair


def used_other_tensors(base: BaseModules, applied: list[str], left_out: list[str]) -> bool:
    def was_used(key: str) -> bool:
        name = re.sub(r"\.lora_.*", ".weight", key.removeprefix("base_model.model."))
        return base.names.canonical(re.sub(r"\.(base_layer|modules_to_save(\.default)?)(?=\.)", "", name)) is not None

    return not all(map(was_used, applied)) or any(map(was_used, left_out))


def computed_another_delta(delta: LoraDelta, v1_scale: float) -> bool:
    """Returns whether version 1 differed: it knew one layout of experts, and looked alpha up by the stored name."""
    has_other_layout = delta.experts > 1 and (delta.transposed or delta.grouped)
    return has_other_layout or delta.scale != v1_scale


def tied_differently(settings: AdapterConfig, pair: TiedPair, copies: FullCopies, loras: int, alike: bool) -> bool:
    """Returns whether version 1 gave the tied embeddings and head other values.

    `loras` counts the LoRA layers on the two, and `alike` says whether both get the same delta.
    """
    own = {name: tensor for name, tensor in (copies.loaded | copies.saved).items() if name in pair.names}
    listed = tuple(settings.names("modules_to_save"))
    is_saved = any(name.removesuffix(".weight").endswith(listed) for name in own)
    stayed_tied = settings.flag("ensure_weight_tying") or not is_saved
    if stayed_tied and len(own) == 1:
        own = dict.fromkeys(pair.names, *own.values())
    correct = copies.tied_initials(pair.names, pair.shares_copy)
    return own != correct or (stayed_tied and loras > 0 and not (loras == 1 and alike))
