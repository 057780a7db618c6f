"""Reads everything of a checkpoint but its weights, and refuses one that cannot be served."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from quantize.adapters.adapter import Adapter
from quantize.adapters.changes import Change
from quantize.adapters.plan import Plan
from quantize.adapters.source import Merged
from quantize.adapters.tying import give_same_tensor
from quantize.architectures.config import Config
from quantize.architectures.description import Slot
from quantize.documents import parse_settings, read_files, uses_versioned_files
from quantize.matching import Matched, match_tensors
from quantize.reward_heads import classifier_document, from_openrlhf, with_adapter_head
from quantize.tensors import FLOATS, Tensor
from quantize.tokenizer import TOKENIZER_FILES, Tokenizer
from quantize.weights import Weights, check_has_weights, find_weights
from storage.source import Source
from submission.errors import RefusedError
from submission.spec import Role

CONFIG = "config.json"

_GENERATION = "generation_config.json"


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    tokenizer: Tokenizer
    tensors: dict[str, Tensor]
    # The tensors that a profile quantizes.
    linear: set[str]
    # Small files that go into the artifact as they are.
    files: dict[str, bytes]
    # What the submitter should know, though it stops nothing.
    notes: list[str]
    changes: dict[str, Change] = field(default_factory=dict)
    slots: dict[str, Slot] = field(default_factory=dict)
    # The name and the rows of its embeddings.
    embedding: tuple[str, int] = ("", 0)
    # 2 where the first version of the build made another model of these files, so that its artifact is never reused.
    merge_version: int = 1

    @property
    def parameters(self) -> int:
        return sum(map(self.parameters_in, self.tensors))

    def parameters_in(self, name: str) -> int:
        holds = slot.holds if (slot := self.slots.get(name)) else None
        return self.tensors[name].elements if holds is None else holds

    @property
    def dtype(self) -> str:
        """That of most of its weights. After a merge, config.json often names another."""
        elements: Counter[str] = Counter()
        for tensor in self.tensors.values():
            elements[tensor.dtype] += tensor.elements if tensor.dtype in FLOATS else 0
        return elements.most_common(1)[0][0]


def read_checkpoint(source: Source, role: Role, *, thorough: bool, to_quantize: bool = False) -> Checkpoint:
    """`thorough` compares all of a stored head with the embeddings that it is tied to, not just its start."""
    check_has_weights(source)
    adapter = Adapter.read(source, role) if isinstance(source, Merged) else None
    if role == "reward":
        config, weights = _read_reward(source, adapter)
    else:
        config, weights = read_config(source, role, to_quantize), find_weights(source)
    matched, plan = match_tensors(config, weights.tensors), Plan({}, [], 1)
    if _unties_head(source, config, matched, {}, thorough):
        matched.notes.append(
            f"config.json ties {_head(matched)} to the embeddings, but the stored head differs, and is kept."
        )
    if adapter:
        config, matched, plan = adapter.apply(config, matched, to_quantize, thorough)
        if _unties_head(source, config, matched, plan.changes, thorough):
            plan.notes.append(f"The adapter makes {_head(matched)} differ from the embeddings, so the two are untied.")
    files = read_files(source, (*TOKENIZER_FILES, _GENERATION))
    tokenizer = Tokenizer(source.label, files)
    embedding = (
        matched.embedding,
        (matched.tensors.get(matched.embedding) or matched.tensors[f"{matched.embedding}_packed"]).shape[0],
    )
    tokenizer.check_fits(*embedding)
    if _GENERATION in files:
        parse_settings(source.label, _GENERATION, files[_GENERATION])
    return Checkpoint(
        config,
        tokenizer,
        matched.tensors,
        matched.linear,
        files | tokenizer.files,
        config.notes + matched.notes + plan.notes,
        plan.changes,
        matched.slots,
        embedding,
        2 if weights.was_misread or uses_versioned_files(source) else plan.merge_version,
    )


def read_config(source: Source, role: Role, to_quantize: bool = False) -> Config:
    if role == "reward":
        return _read_reward(source, Adapter.read(source, role) if isinstance(source, Merged) else None)[0]
    return Config(source.label, _read_document(source), role, to_quantize)


def _read_document(source: Source) -> dict[str, Any]:
    if CONFIG not in source.files:
        raise RefusedError(
            f"{source.label} has no {CONFIG}. Save the model with save_pretrained, and upload all files."
        )
    return parse_settings(source.label, CONFIG, read_files(source, (CONFIG,))[CONFIG])


def _read_reward(source: Source, adapter: Adapter | None) -> tuple[Config, Weights]:
    """A reward model's config depends on its tensors, since the head may be OpenRLHF's or an adapter's."""
    document, weights = _read_document(source), find_weights(source)
    document, stored, notes = from_openrlhf(document, weights.tensors)
    if adapter:
        document = classifier_document(document, adapter.settings, adapter.contents)
    config = Config(source.label, document, "reward")
    config.notes += notes
    if config.labels > 2:
        raise config.refusal(f"has {config.labels} labels. A reward model gives one score, or two (bad and good)")
    if adapter:
        stored = with_adapter_head(config, stored, adapter.settings, adapter.contents)
    return config, replace(weights, tensors=stored)


def _head(matched: Matched) -> str:
    return matched.architecture.head if matched.architecture else ""


def _unties_head(source: Source, config: Config, matched: Matched, changes: dict[str, Change], thorough: bool) -> bool:
    """Drop a tied head that equals the embeddings, or else untie it, and return whether it was untied.

    vLLM ignores the stored head of a tied model and transformers uses it, so the artifact leaves no doubt.
    """
    architecture, tensors = matched.architecture, matched.tensors
    if not (architecture and architecture.tied and config.document.get("tie_word_embeddings", True)):
        return False
    head, embedding = architecture.head, architecture.embedding
    if head not in tensors or embedding not in tensors:
        return False
    ours, theirs = (changes.get(name) or Change(tensors[name]) for name in (head, embedding))
    if give_same_tensor(source, ours, theirs, thorough):
        del tensors[head]
        return False
    config.document["tie_word_embeddings"] = False
    return True
