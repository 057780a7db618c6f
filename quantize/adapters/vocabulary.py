"""The shapes of the tensors that an adapter replaces, of which only those with a row for each token may change."""

from dataclasses import replace

from quantize.adapters.changes import Change
from quantize.adapters.modules import BaseModules
from quantize.adapters.settings import Settings


def fit_shapes(settings: Settings, base: BaseModules, changes: dict[str, Change]) -> None:
    """Put the adapter's copies into `base.tensors`, and the size of its vocabulary into the config."""
    tensors, rows = base.tensors, base.tensors[base.embedding].shape[0]
    embedding = changes.get(base.embedding) or Change(tensors[base.embedding])
    indices = embedding.tokens.indices if embedding.tokens else ()
    size = max([*embedding.start.shape[:1], *(index + 1 for index in indices)], default=rows)
    by_token = {base.embedding, *([base.head, base.head.removesuffix("weight") + "bias"] if base.head else [])}
    for name, tensor in tensors.items():
        change = changes.get(name) or Change(tensor)
        # A bias that lora_bias adds starts empty.
        if change.start.shape == (0,):
            continue
        shape, found = (size, *tensor.shape[1:]) if name in by_token else tensor.shape, _shape_after(change)
        if found != shape and name in by_token and found[1:] == shape[1:]:
            raise settings.adapter_refusal(
                f"was trained with resized embeddings and does not hold all of them: {name} would have {found[0]:,} "
                f"rows in a vocabulary of {size:,}. Train it with both the embeddings and the head in modules_to_save"
            )
        if found != shape:
            raise settings.adapter_refusal(
                f"would leave {name} with the shape {list(found)}, where {list(shape)} is needed. Name the model that "
                f"it was trained on with {base.field}"
            )
        if change.tokens and max(change.tokens.indices) >= shape[0]:
            raise settings.wrong_type("trainable_token_indices", f"rows of {name}")
        tensors[name] = replace(change.start, dtype=tensor.dtype, shape=shape)
    if size != rows:
        document = base.config.document
        document = document["text_config"] if isinstance(document.get("text_config"), dict) else document
        document["vocab_size"] = size
        if type(pad := document.get("pad_token_id")) is int and pad >= size:
            document["pad_token_id"] = None


def _shape_after(change: Change) -> tuple[int, ...]:
    """Trainable tokens can make the rows that follow those of the start, if they leave no gap."""
    if not change.tokens or len(change.start.shape) != 2:
        return change.start.shape
    rows, given = change.start.shape[0], set(change.tokens.indices)
    while rows in given:
        rows += 1
    return rows, change.start.shape[1]
