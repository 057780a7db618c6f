"""The reward model: a transformers sequence classifier that scores candidate replies."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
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
        if dtype != torch.float32:
            _upcast_head(self._model, checkpoint)
        self._max_padded_length = padded_context(checkpoint.config)
        self.context: int | None = checkpoint.context and checkpoint.context - _reserved_positions(self._model)
        self._thread = ThreadPoolExecutor(1, "reward")

    async def score_rows(self, rows: list[list[int]]) -> list[float]:
        """Runs `score` in the model's own thread."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, self.score, rows)

    @torch.inference_mode()
    def score(self, rows: list[list[int]]) -> list[float]:
        """Returns each row's logit, or with two labels the probability of label 1. Batching changes no score."""
        rows = [row or [0] for row in rows]
        if max(map(len, rows)) <= self._max_padded_length:
            logits = self._batch_logits(rows)
        else:
            logits = torch.cat([self._logits([row], [len(row)]) for row in rows])
        if not logits.isfinite().all():
            raise BrokenModelError("reward model")
        scores: list[float] = (logits[:, 0] if logits.shape[1] == 1 else logits.softmax(-1)[:, 1]).tolist()
        return scores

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

    def gpu_share(self, batch_tokens: int, row_tokens: int) -> float:
        """Measures the peak share of GPU memory in use by scoring the largest possible batch."""
        if self._device.type == "cpu":
            return 0.0
        length = min(row_tokens, self.context or row_tokens)
        self.score([[0] * length] * (batch_tokens // length))
        # torch keeps what it has once allocated, so the peak is still held.
        free, total = torch.cuda.mem_get_info(self._device)
        return 1 - free / total


def _reserved_positions(model: Any) -> int:
    """Counts the position embeddings that text cannot use: RoBERTa's family starts after the padding index."""
    padding = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
    return 0 if padding is None else int(padding) + 1


def _upcast_head(model: Any, checkpoint: ArtifactCheckpoint) -> None:
    """Runs the head (all but the base model) in float32, since close scores would tie in 16 bits."""
    for name, part in model.named_children():
        if part is not model.base_model:
            part.float().register_forward_pre_hook(lambda _, inputs: (inputs[0].float(), *inputs[1:]))
            for key, weight in part.named_parameters(name):
                if key in checkpoint:
                    weight.copy_(torch.from_numpy(checkpoint.weight(key).floats()))
