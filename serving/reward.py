"""A sequence classifier that scores candidates."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

from serving.checkpoint import Checkpoint
from serving.errors import BrokenModelError
from serving.hardware import usable_cores
from serving.tokenizer import ModelTokenizer
from serving.torch_model import best_device, dtype_for, load_model, read_config
from submission.errors import RefusedError
from submission.serving import SMALL_REWARD_PARAMETERS


class RewardModel:
    def __init__(self, folder: Path, threads: int | None = None, templates: Sequence[str] = ()) -> None:
        torch.set_num_threads(threads or usable_cores())
        checkpoint = Checkpoint(folder)
        config = read_config(checkpoint)
        if config.num_labels not in (1, 2):
            raise RefusedError(f"The reward model has {config.num_labels} labels, but a score needs one or two.")
        self.tokenizer = ModelTokenizer.load(folder, closed=True, templates=templates)
        self._device = best_device()
        config.use_cache = False
        dtype = torch.float32 if checkpoint.parameters <= SMALL_REWARD_PARAMETERS else dtype_for(self._device)
        self._model = load_model(
            checkpoint, config, MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, self._device, dtype=dtype
        )
        if dtype != torch.float32:
            _widen_head(self._model, checkpoint)
        pad = getattr(config, "pad_token_id", None)
        self._pad: int | None = pad if pad is not None and 0 <= pad < config.vocab_size else None
        # RoBERTa's positions start after its padding index.
        reserved = getattr(getattr(self._model.base_model, "embeddings", None), "padding_idx", -1) + 1
        self.context = checkpoint.context and checkpoint.context - reserved

    @torch.inference_mode()
    def score(self, rows: list[list[int]]) -> list[float]:
        """In one batch. With one label a score is its logit; with two, the probability of label 1."""
        # A decoder is read at its last token that is not the pad token. Where the model has none (GPT-2), any token
        # that is not in the batch will do. Padding on the right moves no position, and the mask hides it from encoders.
        used = {token for row in rows for token in row}
        pad = self._pad if self._pad is not None else next(token for token in count() if token not in used)
        self._model.config.pad_token_id = pad
        width = max(1, *map(len, rows))
        ids = torch.tensor([row + [pad] * (width - len(row)) for row in rows], device=self._device)
        lengths = torch.tensor([max(1, len(row)) for row in rows], device=self._device)
        mask = torch.arange(width, device=self._device) < lengths[:, None]
        logits = self._model(input_ids=ids, attention_mask=mask.long()).logits.double()
        if not logits.isfinite().all():
            raise BrokenModelError("reward model")
        scores: list[float] = (logits[:, 0] if logits.shape[1] == 1 else logits.softmax(-1)[:, 1]).tolist()
        return scores

    def gpu_share(self, candidates: int, tokens: int) -> float:
        """The share of its GPU's memory that it takes at most, measured by scoring the largest batch."""
        if self._device.type == "cpu":
            return 0.0
        self.score([[0] * min(tokens, self.context or tokens)] * candidates)
        # torch keeps what it has once allocated, so the peak is still held.
        free, total = torch.cuda.mem_get_info(self._device)
        return 1 - free / total


def _widen_head(model: Any, checkpoint: Checkpoint) -> None:
    """In 16 bits, scores that are close would tie. The head is all that lies outside the base model."""
    for name, part in model.named_children():
        if part is not model.base_model:
            part.float().register_forward_pre_hook(lambda _, given: (given[0].float(), *given[1:]))
            for key, weight in part.named_parameters(name):
                if key in checkpoint:
                    weight.copy_(torch.from_numpy(checkpoint.weight(key).floats()))
