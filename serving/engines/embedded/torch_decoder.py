"""The decoder that runs well-known model families through transformers' model code, on CUDA if available.

Candidates are not batched. They are appended to the prompt as one sequence, under a mask that lets each see only the
prompt and itself, so the prompt's keys and values exist once however many candidates there are.
"""

from typing import Any

import torch
from transformers import DynamicCache

from quantize.architectures.hf_config import cache_argument
from serving.artifacts.checkpoint import ArtifactCheckpoint, Floats
from serving.engines.embedded.decoder import DecodeStep, WantedLogits
from serving.engines.embedded.torch_adapter import AdaptableDecoder
from serving.engines.torch_model import load_causal_model

_PROMPT = -1  # the owner of the prompt's tokens; any other token is owned by a candidate's index


class TorchDecoder(AdaptableDecoder):
    prefill_chunk = 512

    def __init__(self, checkpoint: ArtifactCheckpoint, threads: int) -> None:
        self._model = load_causal_model(checkpoint, threads)
        self._config, self._device = self._model.config, self._model.device
        self.description = f"torch on {self._device.type}"
        self._cache_argument = cache_argument(self._model)
        probe = DynamicCache()
        self.prefill(probe, 0, [0], "none")
        self.bytes_per_token = sum(keys.nbytes + values.nbytes for keys, values in _layers(probe))

    @torch.inference_mode()
    def new_cache(self, prefix: DynamicCache | None, reused: int, capacity: int) -> DynamicCache:
        # Without a config every layer keeps every token, so any prefix can be reused. Masks apply the sliding window.
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(_layers(prefix) if prefix is not None and reused else []):
            cache.update(keys[:, :, :reused], values[:, :, :reused], layer)
        return cache

    def prefill(self, cache: DynamicCache, start: int, ids: list[int], wanted: WantedLogits) -> Floats:
        positions = torch.arange(start + len(ids))
        logits = self._forward(cache, ids, positions, torch.full_like(positions, _PROMPT), wanted == "all")
        return logits[:0] if wanted == "none" else logits

    def start_decoding(self, cache: DynamicCache, length: int, count: int, steps: int) -> DecodeStep:
        shared_cache = self.new_cache(cache, length, length + count * steps)
        positions, owners = torch.arange(length), torch.full((length,), _PROMPT)

        def step(running: list[int], ids: list[int]) -> Floats:
            nonlocal positions, owners
            positions = torch.cat([positions, (positions[-1] + 1).expand(len(running))])
            owners = torch.cat([owners, torch.tensor(running)])
            return self._forward(shared_cache, ids, positions, owners, all_logits=True)

        return step

    @torch.inference_mode()
    def _forward(
        self, cache: DynamicCache, ids: list[int], positions: torch.Tensor, owners: torch.Tensor, all_logits: bool
    ) -> Floats:
        """Runs `ids`, the tokens that are not cached yet. `positions` and `owners` cover the cached tokens too."""
        positions, owners = positions.to(self._device), owners.to(self._device)
        new = slice(-len(ids), None)
        distance = positions[new, None] - positions
        visible = (distance >= 0) & ((owners == _PROMPT) | (owners == owners[new, None]))
        output = self._call_model(
            input_ids=torch.tensor([ids], device=self._device),
            position_ids=positions[None, new],
            attention_mask=self._masks(visible, distance),
            use_cache=True,
            logits_to_keep=0 if all_logits else 1,
            **{self._cache_argument: cache},
        )
        logits: Floats = output.logits[0].float().cpu().numpy()
        return logits

    def _masks(self, visible: torch.Tensor, distance: torch.Tensor) -> torch.Tensor | dict[str, torch.Tensor]:
        def additive(allowed: torch.Tensor) -> torch.Tensor:
            mask = torch.zeros(allowed.shape, dtype=self._model.dtype, device=self._device)
            return mask.masked_fill_(~allowed, torch.finfo(mask.dtype).min)[None, None]

        window = getattr(self._config, "sliding_window", None)
        if not window:
            return additive(visible)
        sliding = additive(visible & (distance < window))
        if getattr(self._config, "layer_types", None):
            return {"full_attention": additive(visible), "sliding_attention": sliding}
        return sliding


def _layers(cache: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    return [(layer.keys, layer.values) for layer in cache.layers]
