"""The families of the table, through transformers' own model code, on CUDA where there is one.

Candidates are not a batch. They are appended to the prompt as one sequence, under a mask that lets each see only the
prompt and itself, so the prompt's keys and values exist once however many candidates there are.
"""

from typing import Any

import torch
from transformers import DynamicCache

from quantize.architectures.loading import cache_argument
from serving.checkpoint import Checkpoint, Floats
from serving.embedded.decoder import Step, Wanted
from serving.torch_model import causal_model

_PROMPT = -1


class TorchDecoder:
    chunk = 512

    def __init__(self, checkpoint: Checkpoint, context: int, threads: int) -> None:
        self._model = causal_model(checkpoint, threads)
        self._config, self._device = self._model.config, self._model.device
        self.description = f"torch on {self._device.type}"
        self._cache_argument = cache_argument(self._model)
        probe = DynamicCache()
        self.read(probe, 0, [0], "none")
        self.bytes_per_token = sum(keys.nbytes + values.nbytes for keys, values in _layers(probe))

    @torch.inference_mode()
    def remember(self, earlier: DynamicCache | None, kept: int, capacity: int) -> DynamicCache:
        # Without a config every layer keeps every token, so any prefix can be reused. The masks do the sliding.
        memory = DynamicCache()
        for layer, (keys, values) in enumerate(_layers(earlier) if earlier is not None and kept else []):
            memory.update(keys[:, :, :kept], values[:, :, :kept], layer)
        return memory

    def read(self, memory: DynamicCache, start: int, ids: list[int], wanted: Wanted) -> Floats:
        positions = torch.arange(start + len(ids))
        logits = self._forward(memory, ids, positions, torch.full_like(positions, _PROMPT), wanted == "all")
        return logits[:0] if wanted == "none" else logits

    def branch(self, memory: DynamicCache, length: int, count: int, steps: int) -> Step:
        own = self.remember(memory, length, length + count * steps)
        positions, owners = torch.arange(length), torch.full((length,), _PROMPT)

        def step(running: list[int], ids: list[int]) -> Floats:
            nonlocal positions, owners
            positions = torch.cat([positions, (positions[-1] + 1).expand(len(running))])
            owners = torch.cat([owners, torch.tensor(running)])
            return self._forward(own, ids, positions, owners, every=True)

        return step

    @torch.inference_mode()
    def _forward(
        self, memory: DynamicCache, ids: list[int], positions: torch.Tensor, owners: torch.Tensor, every: bool
    ) -> Floats:
        """`positions` and `owners` describe all tokens; `ids` are the last of them, which `memory` lacks."""
        positions, owners = positions.to(self._device), owners.to(self._device)
        new = slice(-len(ids), None)
        distance = positions[new, None] - positions
        visible = (distance >= 0) & ((owners == _PROMPT) | (owners == owners[new, None]))
        output = self._model(
            input_ids=torch.tensor([ids], device=self._device),
            position_ids=positions[None, new],
            attention_mask=self._masks(visible, distance),
            use_cache=True,
            logits_to_keep=0 if every else 1,
            **{self._cache_argument: memory},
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


def _layers(memory: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    return [(layer.keys, layer.values) for layer in memory.layers]
