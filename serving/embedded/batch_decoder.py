"""Any causal model, as transformers itself would run it: with its own masks and cache, and the candidates as a batch.

So it needs to know nothing of the model's layers, and each candidate holds its own copy of the prompt's memory.
"""

from copy import deepcopy
from dataclasses import dataclass, field
from inspect import signature
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from quantize.architectures.loading import cache_argument
from serving.checkpoint import Checkpoint, Floats
from serving.embedded.decoder import Step, Wanted
from serving.torch_model import causal_model

_ORIGINAL = "original_max_position_embeddings"


@dataclass
class Memory:
    # LongRoPE turns every position in another way once a sequence is longer than the model was first trained for.
    is_long: bool
    ids: list[int] = field(default_factory=list)
    cache: Any = None


class BatchDecoder:
    chunk = 512

    def __init__(self, checkpoint: Checkpoint, threads: int) -> None:
        self._model = causal_model(checkpoint, threads)
        self.description = f"torch on {self._model.device.type}, in batches"
        self._cache_name = cache_argument(self._model)
        self._takes = signature(self._model.forward).parameters
        self._rope = getattr(self._model.config, "rope_parameters", None) or {}
        self._short = self._rope[_ORIGINAL] if "short_factor" in self._rope else None
        cache = self._forward(None, [[0]], 0, False, 1)[1]
        layers = getattr(cache, "layers", None) or [None]
        kinds = set(map(type, layers)) if type(cache) is DynamicCache else {type(None)}
        # A model's own kind of cache may hold more than the inherited method knows of.
        self._batches = type(cache) is DynamicCache or "reorder_cache" in vars(type(cache))
        # Some recurrent layers go on from their state only one token at a time.
        self._takes_chunks = kinds <= {DynamicLayer, DynamicSlidingWindowLayer}
        # Other layers have forgotten, or mixed into one state, the tokens that a shorter prompt would go on from.
        self._crops = kinds == {DynamicLayer}
        held = (tensor for layer in layers for tensor in vars(layer).values()) if self._crops else ()
        self.bytes_per_token = sum(tensor.nbytes for tensor in held if isinstance(tensor, torch.Tensor)) or 2**62

    def reusable(self, earlier: Memory, shared: int, capacity: int) -> int:
        return shared if self._crops and earlier.is_long == self._is_long(capacity) else 0

    @torch.inference_mode()
    def remember(self, earlier: Memory | None, kept: int, capacity: int) -> Memory:
        if earlier is None or not kept:
            return Memory(self._is_long(capacity))
        cache = deepcopy(earlier.cache)
        for layer in cache.layers:
            layer.keys, layer.values = layer.keys[..., :kept, :], layer.values[..., :kept, :]
        return Memory(earlier.is_long, earlier.ids[:kept], cache)

    def read(self, memory: Memory, start: int, ids: list[int], wanted: Wanted) -> Floats:
        memory.ids += ids
        if not self._takes_chunks:
            if wanted == "none":
                return np.empty((0, 0), np.float32)
            memory.cache, start = None, 0
        rows = len(ids) if wanted == "all" else 1
        logits, cache = self._forward(memory.cache, [memory.ids[start:]], start, memory.is_long, rows)
        memory.cache = cache if self._batches else None
        return logits[0, :0] if wanted == "none" else logits[0]

    def branch(self, memory: Memory, length: int, count: int, steps: int) -> Step:
        own: list[list[int]] = [[] for _ in range(count)]
        cache, rows, is_long = memory.cache, dict.fromkeys(range(count), 0), memory.is_long

        @torch.inference_mode()
        def step(running: list[int], ids: list[int]) -> Floats:
            nonlocal cache, rows, is_long
            for number, token in zip(running, ids, strict=True):
                own[number].append(token)
            end = length + len(own[running[0]])
            if is_long != (is_long := self._is_long(end)) or cache is None:
                cache, batch = None, [memory.ids + own[number] for number in running]
            else:
                batch = [[token] for token in ids]
                if cache is memory.cache or len(running) < len(rows):
                    cache = deepcopy(cache) if cache is memory.cache else cache
                    cache.reorder_cache(torch.tensor([rows[number] for number in running], device=self._model.device))
            logits, cache = self._forward(cache, batch, end - len(batch[0]), is_long, 1)
            cache, rows = cache if self._batches else None, {number: row for row, number in enumerate(running)}
            return logits[:, 0]

        return step

    def _is_long(self, length: int) -> bool:
        return self._short is not None and length > self._short

    @torch.inference_mode()
    def _forward(self, cache: Any, batch: list[list[int]], start: int, is_long: bool, rows: int) -> tuple[Floats, Any]:
        """The logits of the last `rows` tokens of each sequence."""
        if self._short:
            # transformers decides by the positions at hand, and the first chunk of a long prompt has only early ones.
            self._rope[_ORIGINAL] = min(2, self._short) if is_long else self._short
        ids = torch.tensor(batch, device=self._model.device)
        positions = torch.arange(start, start + ids.shape[1], device=ids.device).expand_as(ids)
        offered = {"logits_to_keep": rows, "position_ids": positions}
        options = {name: value for name, value in offered.items() if name in self._takes}
        output = self._model(input_ids=ids, use_cache=True, **options, **{self._cache_name: cache})
        return output.logits[:, -rows:].float().cpu().numpy(), getattr(output, self._cache_name, None)
