"""Checks the shapes of the tensors that an adapter replaces. Only those with a row for each token may be resized."""

from dataclasses import replace

from quantize.adapters.changes import TensorChange, TensorChanges
from quantize.adapters.config import AdapterConfig
from quantize.adapters.planning.base_modules import BaseModules


def check_and_resize_tensors(settings: AdapterConfig, base: BaseModules, changes: TensorChanges) -> None:
    """Updates `base.tensors` and the config's vocab_size in place, and raises if a replacement does not fit."""
    tensors, old_vocab_size = base.tensors, base.tensors[base.embedding].shape[0]
    embedding = changes[base.embedding]
    indices = embedding.tokens.indices if embedding.tokens else ()
    vocab_size = max([*embedding.initial.shape[:1], *(index + 1 for index in indices)], default=old_vocab_size)
    per_token = {base.embedding, *([base.head, base.head.removesuffix("weight") + "bias"] if base.head else [])}
    for name, tensor in tensors.items():
        change = changes[name]
        # A bias that lora_bias adds starts empty.
        if change.initial.shape == (0,):
            continue
        shape, found = (vocab_size, *tensor.shape[1:]) if name in per_token else tensor.shape, _shape_after(change)
        if found != shape and name in per_token and found[1:] == shape[1:]:
            raise settings.weights_error(
                f"was trained with resized embeddings, but lacks some tokens' rows: {name} would have {found[0]:,} "
                f"rows in a vocabulary of {vocab_size:,}. Train it with both the embeddings and the head in "
                "modules_to_save"
            )
        if found != shape:
            raise settings.weights_error(
                f"would leave {name} with the shape {list(found)}, where {list(shape)} is needed. "
                f"{base.wrong_base_advice}"
            )
        if change.tokens and max(change.tokens.indices) >= shape[0]:
            raise settings.value_error("trainable_token_indices", f"rows of {name}")
        tensors[name] = replace(change.initial, dtype=tensor.dtype, shape=shape)
    if vocab_size != old_vocab_size:
        document = base.config.document
        document = document["text_config"] if isinstance(document.get("text_config"), dict) else document
        document["vocab_size"] = vocab_size
        if type(pad := document.get("pad_token_id")) is int and pad >= vocab_size:
            document["pad_token_id"] = None


def _shape_after(change: TensorChange) -> tuple[int, ...]:
    """Returns the tensor's shape after appending the trainable tokens that follow its last row without a gap."""
    if not change.tokens or len(change.initial.shape) != 2:
        return change.initial.shape
    rows, given = change.initial.shape[0], set(change.tokens.indices)
    while rows in given:
        rows += 1
    return rows, change.initial.shape[1]
