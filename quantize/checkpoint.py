"""Reads and validates a checkpoint's config, tokenizer and tensor headers. Refuses one that cannot be served."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from quantize.adapters.adapter import Adapter
from quantize.adapters.changes import TensorChange
from quantize.adapters.planning.planner import MergePlan
from quantize.architectures.config import ModelConfig
from quantize.architectures.description import Slot
from quantize.architectures.matching import MatchedTensors, match_tensors
from quantize.formats.small_files import CONFIG as CONFIG
from quantize.formats.small_files import parse_settings, read_files, uses_versioned_files
from quantize.formats.tensor_reader import same_values
from quantize.formats.tensors import FLOATS, Tensor
from quantize.formats.tokenizer_files import TOKENIZER_FILES, TokenizerFiles
from quantize.formats.weight_files import Weights, find_weights, require_weight_files
from quantize.reward_heads import classifier_config, from_openrlhf, with_adapter_head
from storage.source import Source
from submission.errors import RefusedError
from submission.spec import Role

_GENERATION_CONFIG = "generation_config.json"


@dataclass(frozen=True)
class Checkpoint:
    """A validated checkpoint, with its adapter's changes planned. The weights themselves have not been read."""

    config: ModelConfig
    tensors: dict[str, Tensor]
    # The tensors that a profile quantizes.
    linear: set[str]
    # Small files that go into the artifact as they are.
    files: dict[str, bytes]
    # Warnings for the submitter.
    notes: list[str]
    changes: dict[str, TensorChange]
    slots: dict[str, Slot]
    # The name of the embedding matrix, and its number of rows.
    embedding: tuple[str, int]
    # 2 if earlier releases built other weights from these files, so that their artifact must not be reused; else 1.
    merge_version: int

    @property
    def parameters(self) -> int:
        return sum(map(self.parameters_in, self.tensors))

    def parameters_in(self, name: str) -> int:
        count = slot.holds if (slot := self.slots.get(name)) else None
        return self.tensors[name].elements if count is None else count

    @property
    def dtype(self) -> str:
        """The dtype of most of the weights. After a model merge, config.json often names another."""
        elements: Counter[str] = Counter()
        for tensor in self.tensors.values():
            elements[tensor.dtype] += tensor.elements if tensor.dtype in FLOATS else 0
        return elements.most_common(1)[0][0]


def read_checkpoint(source: Source, role: Role, *, compare_in_full: bool, to_quantize: bool = False) -> Checkpoint:
    """Reads a checkpoint. Without `compare_in_full`, only a tied head's first block is compared."""
    require_weight_files(source)
    adapter = Adapter.read(source, role)
    if role == "reward":
        config, weights = _read_reward(source, adapter)
    else:
        config, weights = read_config(source, role, to_quantize), find_weights(source)
    matched, plan = match_tensors(config, weights.tensors), MergePlan({}, [], 1)
    head = matched.architecture.head if matched.architecture else ""
    if _resolve_tied_head(source, config, matched, {}, compare_in_full):
        matched.notes.append(f"config.json ties {head} to the embeddings, but the stored head differs, and is kept.")
    if adapter:
        config, matched, plan = adapter.apply(config, matched, compare_in_full)
        if _resolve_tied_head(source, config, matched, plan.changes, compare_in_full):
            plan.notes.append(f"The adapter makes {head} differ from the embeddings, so the two are untied.")
    files = read_files(source, (*TOKENIZER_FILES, _GENERATION_CONFIG))
    tokenizer = TokenizerFiles(source.label, files)
    table = matched.tensors.get(matched.embedding) or matched.tensors[f"{matched.embedding}_packed"]
    embedding = matched.embedding, table.shape[0]
    tokenizer.require_embeddings(*embedding)
    if _GENERATION_CONFIG in files:
        parse_settings(source.label, _GENERATION_CONFIG, files[_GENERATION_CONFIG])
    return Checkpoint(
        config,
        matched.tensors,
        set() if config.quantization else {name for name, slot in matched.slots.items() if slot.linear},
        files | tokenizer.files,
        config.notes + matched.notes + plan.notes,
        plan.changes,
        matched.slots,
        embedding,
        2 if weights.was_misread or uses_versioned_files(source) else plan.merge_version,
    )


def read_config(source: Source, role: Role, to_quantize: bool = False) -> ModelConfig:
    if role == "reward":
        return _read_reward(source, Adapter.read(source, role))[0]
    return ModelConfig(source.label, _read_config_json(source), role, to_quantize)


def _read_config_json(source: Source) -> dict[str, Any]:
    if CONFIG not in source.files:
        raise RefusedError(f"{source.label} has no {CONFIG}. Save the model with save_pretrained, and upload it all.")
    return parse_settings(source.label, CONFIG, read_files(source, (CONFIG,))[CONFIG])


def _read_reward(source: Source, adapter: Adapter | None) -> tuple[ModelConfig, Weights]:
    """Reads a reward model's config together with its tensors, since the head may be OpenRLHF's or an adapter's."""
    document, weights = _read_config_json(source), find_weights(source)
    document, stored, notes = from_openrlhf(document, weights.tensors)
    if adapter:
        document = classifier_config(document, adapter)
    config = ModelConfig(source.label, document, "reward")
    config.notes += notes
    if config.labels > 2:
        raise config.refusal(f"has {config.labels} labels. A reward model gives one score, or two (bad and good)")
    if adapter:
        stored = with_adapter_head(config, stored, adapter)
    return config, replace(weights, tensors=stored)


def _resolve_tied_head(
    source: Source,
    config: ModelConfig,
    matched: MatchedTensors,
    changes: dict[str, TensorChange],
    compare_in_full: bool,
) -> bool:
    """Drops a tied head that equals the embeddings, or else unties it. Returns whether it was untied.

    vLLM ignores the stored head of a tied model and transformers uses it, so the artifact must be unambiguous.
    """
    architecture, tensors = matched.architecture, matched.tensors
    if not (architecture and architecture.tied and config.document.get("tie_word_embeddings", True)):
        return False
    head, embedding = architecture.head, architecture.embedding
    if head not in tensors or embedding not in tensors:
        return False
    first, second = (changes.get(name) or TensorChange(tensors[name]) for name in (head, embedding))
    same_steps = replace(first, initial=second.initial) == second
    if same_steps and same_values(source, first.initial, second.initial, compare_in_full):
        del tensors[head]
        return False
    config.document["tie_word_embeddings"] = False
    return True
