"""Detects adapters that merge version 1 merged wrongly, so that their old artifacts are not reused.

Version 1 applied every tensor that it could place, whatever the config targeted, and wrote any change of a tied head or
embedding into both. It dropped what it could not place in a multimodal model. An adapter that it refused has no
artifact, so the results here do not matter for it.
"""

import re

from quantize.adapters.changes import LoraDelta
from quantize.adapters.config import AdapterConfig
from quantize.adapters.planning.base_modules import BaseModules
from quantize.adapters.planning.full_copies import FullCopies
from quantize.formats.tensors import Tensor


def used_other_tensors(base: BaseModules, applied: list[str], left_out: list[str]) -> bool:
    def was_used(key: str) -> bool:
        name = re.sub(r"\.lora_.*", ".weight", key.removeprefix("base_model.model."))
        return base.names.canonical(re.sub(r"\.(base_layer|modules_to_save(\.default)?)(?=\.)", "", name)) is not None

    return not all(map(was_used, applied)) or any(map(was_used, left_out))


def computed_another_delta(delta: LoraDelta, v1_scale: float) -> bool:
    """Version 1 read a parameter's matrices in one layout only, and looked alpha up by the file's name alone."""
    is_reread = delta.experts > 1 and (delta.transposed or delta.grouped)
    return is_reread or delta.scale != v1_scale


def tied_differently(
    settings: AdapterConfig,
    pair: tuple[str, str],
    copies: FullCopies,
    starts: dict[str, Tensor],
    layers: int,
    alike: bool,
) -> bool:
    """Returns whether version 1 gave the tied embeddings and head other values.

    `starts` are their correct starting tensors, `layers` counts their LoRAs, and `alike` says if both get one delta.
    """
    own = {name: tensor for name, tensor in (copies.loaded | copies.saved).items() if name in pair}
    listed = tuple(settings.names("modules_to_save"))
    is_saved = any(name.removesuffix(".weight").endswith(listed) for name in own)
    stayed_tied = settings.flag("ensure_weight_tying") or not is_saved
    if stayed_tied and len(own) == 1:
        own = dict.fromkeys(pair, *own.values())
    return own != starts or (stayed_tied and layers > 0 and not (layers == 1 and alike))
