"""Tells whether version 1 of the merge built another model from an adapter, whose artifact must then not be reused.

Version 1 applied every tensor that it could place, whatever the config targeted, and wrote any change of a tied
head or embedding into both. It dropped what it could not place in a multimodal model. For an adapter that it refused
there is no artifact, so the answers here do not matter.
"""

import re

from quantize.adapters.changes import Product
from quantize.adapters.copies import Copies
from quantize.adapters.modules import BaseModules
from quantize.adapters.settings import Settings
from quantize.tensors import Tensor


def used_other_tensors(base: BaseModules, applied: list[str], left_out: list[str]) -> bool:
    def was_used(key: str) -> bool:
        name = re.sub(r"\.lora_.*", ".weight", key.removeprefix("base_model.model."))
        return base.names.whole(re.sub(r"\.(base_layer|modules_to_save(\.default)?)(?=\.)", "", name)) is not None

    return not all(map(was_used, applied)) or any(map(was_used, left_out))


def computed_another_product(product: Product, first_scale: float) -> bool:
    """It read a parameter's matrices in one way only, and looked up alpha by the name in the file alone."""
    is_reread = product.experts > 1 and (product.transposed or product.grouped)
    return is_reread or product.scale != first_scale


def tied_otherwise(
    settings: Settings, pair: tuple[str, str], copies: Copies, starts: dict[str, Tensor], layers: int, alike: bool
) -> bool:
    """`starts` are the pair's right copies. `layers` counts the LoRAs on it, and `alike` says if both get the same."""
    own = {name: tensor for name, tensor in (copies.loaded | copies.saved).items() if name in pair}
    listed = tuple(settings.names("modules_to_save"))
    is_saved = any(name.removesuffix(".weight").endswith(listed) for name in own)
    stayed_tied = settings.flag("ensure_weight_tying") or not is_saved
    if stayed_tied and len(own) == 1:
        own = dict.fromkeys(pair, *own.values())
    return own != starts or (stayed_tied and layers > 0 and not (layers == 1 and alike))
