"""The fallback decoder: runs any causal model with transformers' own masks and cache, and candidates as a batch.

It needs no knowledge of the model's layers, but each candidate holds its own copy of the prompt's KV cache.
"""

from copy import deepcopy
from dataclasses import dataclass, field
from inspect import signature
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from quantize.architectures.hf_config import cache_argument
from serving.artifacts.checkpoint import ArtifactCheckpoint, Floats
from serving.engines.embedded.decoder import DecodeStep, WantedLogits
from serving.engines.embedded.torch_adapter import AdaptableDecoder
from serving.engines.torch_model import load_causal_model

_ORIGINAL_CONTEXT_KEY = "original_max_position_embeddings"


@dataclass
class _PromptState:
    # LongRoPE rotates every position differently once a sequence exceeds the model's original context length.
    is_long: bool
    ids: list[int] = field(default_factory=list)
    cache: Any = None


class BatchDecoder(AdaptableDecoder):
    prefill_chunk = 512

    def __init__(self, checkpoint: ArtifactCheckpoint, threads: int) -> None:
        self._model = load_causal_model(checkpoint, threads)
        self.description = f"torch on {self._model.device.type}, in batches"
        self._cache_name = cache_argument(self._model)
        self._forward_parameters = signature(self._model.forward).parameters
        self._rope = getattr(self._model.config, "rope_parameters", None) or {}
        self._original_context = self._rope[_ORIGINAL_CONTEXT_KEY] if "short_factor" in self._rope else None
        cache = self._forward(None, [[0]], 0, False, 1)[1]
        layers = getattr(cache, "layers", None) or [None]
        layer_types = set(map(type, layers)) if type(cache) is DynamicCache else {type(None)}
        # A model's custom cache class may hold state that an inherited `reorder_cache` would miss.
        self._can_reorder = type(cache) is DynamicCache or "reorder_cache" in vars(type(cache))
        # Some recurrent layers can continue from their state only one token at a time.
        self._can_chunk = layer_types <= {DynamicLayer, DynamicSlidingWindowLayer}
        # Other layer types discard earlier tokens or mix them into one state, so they cannot be cut back to a prefix.
        self._can_crop = layer_types == {DynamicLayer}
        # A cache that cannot be cropped gets a huge size, which keeps it out of the prefix cache.
        tensors = (tensor for layer in layers for tensor in vars(layer).values()) if self._can_crop else ()
        self.bytes_per_token = sum(tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor)) or 2**62

    def reusable_tokens(self, prefix: _PromptState, shared: int, capacity: int) -> int:
        return shared if self._can_crop and prefix.is_long == self._is_long(capacity) else 0

    @torch.inference_mode()
    def new_cache(self, prefix: _PromptState | None, reused: int, capacity: int) -> _PromptState:
        if prefix is None or not reused:
            return _PromptState(self._is_long(capacity))
        cache = deepcopy(prefix.cache)
        for layer in cache.layers:
            layer.keys, layer.values = layer.keys[..., :reused, :], layer.values[..., :reused, :]
        return _PromptState(prefix.is_long, prefix.ids[:reused], cache)

    def prefill(self, state: _PromptState, start: int, ids: list[int], wanted: WantedLogits) -> Floats:
        state.ids += ids
        if not self._can_chunk:
            if wanted == "none":
                return np.empty((0, 0), np.float32)
            state.cache, start = None, 0
        rows = len(ids) if wanted == "all" else 1
        logits, cache = self._forward(state.cache, [state.ids[start:]], start, state.is_long, rows)
        state.cache = cache if self._can_reorder else None
        return logits[0, :0] if wanted == "none" else logits[0]

    def start_decoding(self, state: _PromptState, length: int, count: int, steps: int) -> DecodeStep:
        generated: list[list[int]] = [[] for _ in range(count)]
        cache, rows, is_long = state.cache, dict.fromkeys(range(count), 0), state.is_long

        @torch.inference_mode()
        def step(running: list[int], ids: list[int]) -> Floats:
            nonlocal cache, rows, is_long
            for index, token in zip(running, ids, strict=True):
                generated[index].append(token)
            end = length + len(generated[running[0]])
            if is_long != (is_long := self._is_long(end)) or cache is None:
                cache, batch = None, [state.ids + generated[index] for index in running]
            else:
                batch = [[token] for token in ids]
                if cache is state.cache or len(running) < len(rows):
                    cache = deepcopy(cache) if cache is state.cache else cache
                    cache.reorder_cache(torch.tensor([rows[index] for index in running], device=self._model.device))
            logits, cache = self._forward(cache, batch, end - len(batch[0]), is_long, 1)
            cache, rows = cache if self._can_reorder else None, {index: row for row, index in enumerate(running)}
            return logits[:, 0]

        return step

    def _is_long(self, length: int) -> bool:
        return self._original_context is not None and length > self._original_context

    @torch.inference_mode()
    def _forward(self, cache: Any, batch: list[list[int]], start: int, is_long: bool, rows: int) -> tuple[Floats, Any]:
        """Returns the logits of the last `rows` tokens of each sequence, and the updated cache."""
        if self._original_context:
            # Forces LongRoPE's long factors. transformers would choose by position, and so miss a prompt's first chunk.
            self._rope[_ORIGINAL_CONTEXT_KEY] = min(2, self._original_context) if is_long else self._original_context
        ids = torch.tensor(batch, device=self._model.device)
        positions = torch.arange(start, start + ids.shape[1], device=ids.device).expand_as(ids)
        offered = {"logits_to_keep": rows, "position_ids": positions}
        options = {name: value for name, value in offered.items() if name in self._forward_parameters}
        output = self._call_model(input_ids=ids, use_cache=True, **options, **{self._cache_name: cache})
        return output.logits[:, -rows:].float().cpu().numpy(), getattr(output, self._cache_name, None)
