"""The reward model: a transformers sequence classifier that scores candidate replies."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from quantize.architectures.embedded_engine import padded_context
from quantize.architectures.hf_config import inference_config
from serving.artifacts.checkpoint import ArtifactCheckpoint
from serving.artifacts.tokenizer_files import load_tokenizer
from serving.engines.hardware import usable_cores
from serving.engines.torch_model import best_device, dtype_for, load_model
from serving.errors import BrokenModelError
from submission.errors import RefusedError
from submission.settings.serving import SMALL_REWARD_PARAMETERS

log = logging.getLogger(__name__)

_CUDA_CONTEXT_BYTES = 2**29


class RewardModel:
    def __init__(self, folder: Path, threads: int | None = None, templates: Sequence[str] = ()) -> None:
        torch.set_num_threads(threads or usable_cores())
        checkpoint = ArtifactCheckpoint(folder)
        config = inference_config(checkpoint.config)
        if config.num_labels not in (1, 2):
            raise RefusedError(f"The reward model has {config.num_labels} labels, but a score needs one or two.")
        self.tokenizer = load_tokenizer(folder, add_closing_tokens=True, templates=templates)
        self._device = best_device()
        config.use_cache = False
        dtype = torch.float32 if checkpoint.parameters <= SMALL_REWARD_PARAMETERS else dtype_for(self._device)
        classes = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        self._model = load_model(checkpoint, config, classes, self._device, dtype=dtype)
        self._dtype = dtype
        _keep_head_in_float32(self._model, checkpoint)
        self._max_padded_length = padded_context(checkpoint.config)
        self.context: int | None = checkpoint.context and checkpoint.context - _reserved_positions(self._model)
        # On a GPU, a model that is kept in fp32 still multiplies in fp16, which is several times faster. That changes
        # the winner far less often than bf16 does (`benchmarks.reward_precision`).
        self.product_dtype = torch.float16 if dtype == torch.float32 and self._device.type == "cuda" else dtype

    @torch.inference_mode()
    def score(self, rows: list[list[int]]) -> list[float]:
        """Returns each row's logit, or with two labels the probability of label 1. Batching changes only rounding."""
        rows = [row or [0] for row in rows]
        is_narrowed = self.product_dtype != self._dtype
        with torch.autocast(self._device.type, self.product_dtype) if is_narrowed else nullcontext():
            logits = self._all_logits(rows)
        if is_narrowed and not logits.isfinite().all():
            log.warning("The reward model overflows in fp16, and computes in fp32 from now on.")
            self.product_dtype = self._dtype
            return self.score(rows)
        if not logits.isfinite().all():
            raise BrokenModelError("reward model")
        scores: list[float] = (logits[:, 0] if logits.shape[1] == 1 else logits.softmax(-1)[:, 1]).tolist()
        return scores

    def _all_logits(self, rows: list[list[int]]) -> torch.Tensor:
        if max(map(len, rows)) <= self._max_padded_length:
            return self._batch_logits(rows)
        return torch.cat([self._logits([row], [len(row)]) for row in rows])

    def _batch_logits(self, rows: list[list[int]]) -> torch.Tensor:
        # A decoder is scored at its last token that is not padding. If the model has no pad token (GPT-2), any token
        # that is not in the batch will do. Padding on the right moves no position, and the mask hides it from encoders.
        config, used = self._model.config, {token for row in rows for token in row}
        pad = configured_pad = config.pad_token_id
        if configured_pad is None or configured_pad < 0:
            pad = next((token for token in range(config.vocab_size) if token not in used), None)
        if pad is None:
            return torch.cat([self._logits([row], [len(row)]) for row in rows])
        config.pad_token_id, width = pad, max(map(len, rows))
        try:
            return self._logits([row + [pad] * (width - len(row)) for row in rows], list(map(len, rows)))
        finally:
            config.pad_token_id = configured_pad

    def _logits(self, rows: list[list[int]], lengths: list[int]) -> torch.Tensor:
        ids = torch.tensor(rows, device=self._device)
        mask = torch.arange(ids.shape[1], device=self._device) < torch.tensor(lengths, device=self._device)[:, None]
        logits: torch.Tensor = self._model(input_ids=ids, attention_mask=mask.long()).logits.double()
        return logits

    def warm_up(self, batch_tokens: int, row_tokens: int) -> float:
        """Scores a first batch, which on a GPU is the largest possible. Returns its peak share of the GPU's memory."""
        length = min(row_tokens, self.context or row_tokens)
        self.score([[0] * min(length, 8), [0]])
        if self._device.type == "cpu":
            return 0.0
        self.score([[0] * length] * (batch_tokens // length))
        # torch keeps what it has once allocated, so the peak is still held. Other processes' memory does not count.
        held = torch.cuda.memory_reserved(self._device) + _CUDA_CONTEXT_BYTES
        return float(held / torch.cuda.get_device_properties(self._device).total_memory)


def _reserved_positions(model: Any) -> int:
    """Counts the position embeddings that text cannot use: RoBERTa's family starts after the padding index."""
    padding = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
    return 0 if padding is None else int(padding) + 1


def _keep_head_in_float32(model: Any, checkpoint: ArtifactCheckpoint) -> None:
    """Runs the head (all but the base model) in float32, since close scores would tie in 16 bits."""
    for name, part in model.named_children():
        if part is not model.base_model:
            part.float().forward = partial(_in_float32, part.forward)
            for key, weight in part.named_parameters(name):
                if key in checkpoint:
                    weight.copy_(torch.from_numpy(checkpoint.weight(key).floats()))


def _in_float32(forward: Callable[..., Any], hidden: torch.Tensor, *more: Any, **options: Any) -> Any:
    with torch.autocast(hidden.device.type, enabled=False):
        return forward(hidden.float(), *more, **options)
