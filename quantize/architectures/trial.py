"""Runs a model that has no weights, to see that it can, and what it remembers. This runs in the child process."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from quantize.architectures.loading import cache_argument
from submission.errors import RefusedError
from submission.facts import CacheLayers
from submission.spec import Role

_TOKENS = 3
_MOST_BUFFER_BYTES = 2**33
_UNKNOWABLE = re.compile(r"meta tensor|Meta kernel|'Meta' backend|device meta|data-dependent|data-independent", re.I)


def check_buffers(model: Any) -> None:
    """Some families compute a table or a mask for every position as they load, which no stored tensor vouches for."""
    sizes = {name: buffer.numel() * buffer.element_size() for name, buffer in model.named_buffers()}
    stored = model.state_dict().keys()
    if (total := sum(size for name, size in sizes.items() if name not in stored)) > _MOST_BUFFER_BYTES:
        raise RefusedError(
            f"config.json calls for {total >> 30:,} GiB of tables that are computed for every position. "
            "Lower max_position_embeddings to what the model was trained with."
        )


class _Guessing(TorchDispatchMode):
    """Where the model asks for a value, which the meta device lacks, it is told 0."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype, device="cpu").item()
        return func(*args, **(kwargs or {}))


def try_out(model: Any, role: Role) -> tuple[CacheLayers, ...]:
    """Raises what the model does. Empty if it keeps no cache, or cannot be run without values."""
    ids, name = torch.zeros((1, _TOKENS), dtype=torch.long, device="meta"), cache_argument(model)
    try:
        with torch.no_grad(), _Guessing():  # type: ignore[no-untyped-call]
            if role == "reward":
                model(input_ids=ids)
                return ()
            cache = getattr(model(input_ids=ids, use_cache=True), name, None)
    except (NotImplementedError, RuntimeError) as error:
        if _UNKNOWABLE.search(str(error)):
            return ()
        raise
    kinds = Counter(_remembered(layer) for layer in getattr(cache, "layers", ()))
    return tuple(
        CacheLayers(layers=count, per_token=per_token, window=window, state=state)
        for (per_token, window, state), count in kinds.items()
        if per_token or state
    )


def _remembered(layer: Any) -> tuple[int, int, int]:
    held = [tensor for name in ("keys", "values") if (tensor := getattr(layer, name, None)) is not None]
    per_token = sum(tensor.numel() // tensor.shape[-2] for tensor in held if tensor.numel())
    state = sum(tensor.numel() for name, value in vars(layer).items() if "states" in name for tensor in _tensors(value))
    return per_token, getattr(layer, "sliding_window", None) or 0, state


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    values = value.values() if isinstance(value, dict) else [value]
    return (tensor for tensor in values if isinstance(tensor, torch.Tensor))
