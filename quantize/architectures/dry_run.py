"""Runs a model without weights, to check that it works and to measure its cache. This runs in the worker."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from quantize.architectures.hf_config import cache_argument
from submission.errors import RefusedError
from submission.facts import CacheLayers
from submission.spec import Role

_TOKENS = 3
_MAX_BUFFER_BYTES = 2**33
_NEEDS_VALUES = re.compile(r"meta tensor|Meta kernel|'Meta' backend|device meta|data-dependent|data-independent", re.I)


def check_buffers(model: Any) -> None:
    """Limits the per-position tables and masks that some families compute on loading, which no file size bounds."""
    sizes = {name: buffer.numel() * buffer.element_size() for name, buffer in model.named_buffers()}
    stored = model.state_dict().keys()
    if (total := sum(size for name, size in sizes.items() if name not in stored)) > _MAX_BUFFER_BYTES:
        raise RefusedError(
            f"config.json calls for {total >> 30:,} GiB of tables that are computed for every position. "
            "Lower max_position_embeddings to what the model was trained with."
        )


class _ZeroScalars(TorchDispatchMode):
    """Returns 0 wherever the model reads a scalar from a meta tensor, which has no values."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype, device="cpu").item()
        return func(*args, **(kwargs or {}))


def dry_run(model: Any, role: Role) -> tuple[CacheLayers, ...]:
    """Returns the cache's layout after a forward pass, or nothing if there is no cache or real values are needed."""
    ids, name = torch.zeros((1, _TOKENS), dtype=torch.long, device="meta"), cache_argument(model)
    try:
        with torch.no_grad(), _ZeroScalars():  # type: ignore[no-untyped-call]
            if role == "reward":
                model(input_ids=ids)
                return ()
            cache = getattr(model(input_ids=ids, use_cache=True), name, None)
    except (NotImplementedError, RuntimeError) as error:
        if _NEEDS_VALUES.search(str(error)):
            return ()
        raise
    kinds = Counter(_cache_sizes(layer) for layer in getattr(cache, "layers", ()))
    return tuple(
        CacheLayers(layers=count, per_token=per_token, window=window, state=state)
        for (per_token, window, state), count in kinds.items()
        if per_token or state
    )


def _cache_sizes(layer: Any) -> tuple[int, int, int]:
    """Returns a cache layer's elements per token, its sliding window, and its elements of recurrent state."""
    tensors = [tensor for name in ("keys", "values") if (tensor := getattr(layer, name, None)) is not None]
    per_token = sum(tensor.numel() // tensor.shape[-2] for tensor in tensors if tensor.numel())
    state = sum(tensor.numel() for name, value in vars(layer).items() if "states" in name for tensor in _tensors(value))
    return per_token, getattr(layer, "sliding_window", None) or 0, state


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    values = value.values() if isinstance(value, dict) else [value]
    return (tensor for tensor in values if isinstance(tensor, torch.Tensor))
