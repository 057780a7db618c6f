"""Reads everything of a checkpoint but its weights, and refuses one that cannot be served."""

from collections import Counter
from dataclasses import dataclass, field

from quantize.adapters.changes import Change, apply_adapter
from quantize.adapters.source import Merged
from quantize.architectures.config import Config
from quantize.architectures.description import Slot
from quantize.documents import parse_settings, read_files
from quantize.matching import Matched, match_tensors
from quantize.reading import same_values
from quantize.tensors import FLOATS, Tensor
from quantize.tokenizer import TOKENIZER_FILES, Tokenizer
from quantize.weights import check_has_weights, find_tensors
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
    # 2 for an adapter that the first version of the merge got wrong, so that its artifact is never reused.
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
    if isinstance(source, Merged) and role == "reward":
        raise RefusedError(f"{source.adapter.label} is an adapter. Merge a reward model with merge_and_unload() first.")
    check_has_weights(source)
    config = read_config(source, role, to_quantize)
    matched = match_tensors(config, find_tensors(source))
    _settle_head(source, config, matched, {}, thorough)
    changes = apply_adapter(source, config, matched) if isinstance(source, Merged) else {}
    _settle_head(source, config, matched, changes, thorough)
    files = read_files(source, (*TOKENIZER_FILES, _GENERATION))
    tokenizer = Tokenizer(source.label, files)
    embedding = (
        matched.embedding,
        (matched.tensors.get(matched.embedding) or matched.tensors[f"{matched.embedding}_packed"]).shape[0],
    )
    tokenizer.check_fits(*embedding)
    if _GENERATION in files:
        parse_settings(source.label, _GENERATION, files[_GENERATION])
    notes, files = config.notes + matched.notes, files | tokenizer.files
    return Checkpoint(
        config, tokenizer, matched.tensors, matched.linear, files, notes, changes, matched.slots, embedding
    )


def read_config(source: Source, role: Role, to_quantize: bool = False) -> Config:
    if CONFIG not in source.files:
        raise RefusedError(
            f"{source.label} has no {CONFIG}. Save the model with save_pretrained, and upload all files."
        )
    document = parse_settings(source.label, CONFIG, read_files(source, (CONFIG,))[CONFIG])
    config = Config(source.label, document, role, to_quantize)
    if role == "reward" and config.labels > 2:
        raise config.refusal(f"has {config.labels} labels. A reward model gives one score, or two (bad and good)")
    return config


def _settle_head(source: Source, config: Config, matched: Matched, changes: dict[str, Change], thorough: bool) -> None:
    """vLLM ignores the stored head of a tied model and transformers uses it, so the artifact leaves no doubt."""
    architecture, tensors = matched.architecture, matched.tensors
    if not (architecture and architecture.tied and config.document.get("tie_word_embeddings", True)):
        return
    head, embedding = architecture.head, architecture.embedding
    if head not in tensors or embedding not in tensors:
        return
    ours, theirs = (changes.get(name) or Change(tensors[name]) for name in (head, embedding))
    if ours.products == theirs.products and same_values(source, ours.start, theirs.start, thorough):
        del tensors[head]
    else:
        config.document["tie_word_embeddings"] = False
        matched.notes.append(f"config.json ties {head} to the embeddings, but the stored head differs, and is kept.")
