"""Reads everything of a checkpoint but its weights, and refuses one that cannot be served."""

from collections import Counter
from dataclasses import dataclass

from quantize.architectures import HEAD
from quantize.config import Config
from quantize.documents import parse_settings, read_files
from quantize.matching import Matched, match_tensors
from quantize.reading import same_values
from quantize.tensors import Tensor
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

    @property
    def parameters(self) -> int:
        return sum(tensor.elements for tensor in self.tensors.values())

    @property
    def dtype(self) -> str:
        """That of most of its weights. After a merge, config.json often names another."""
        elements: Counter[str] = Counter()
        for tensor in self.tensors.values():
            elements[tensor.dtype] += tensor.elements
        return elements.most_common(1)[0][0]


def read_checkpoint(source: Source, role: Role, *, thorough: bool) -> Checkpoint:
    """`thorough` compares all of a stored head with the embeddings that it is tied to, not just its start."""
    check_has_weights(source)
    config = _read_config(source, role)
    matched = match_tensors(config, find_tensors(source))
    files = read_files(source, (*TOKENIZER_FILES, _GENERATION))
    tokenizer = Tokenizer(source.label, files)
    tokenizer.check_fits(matched.embedding, matched.tensors[matched.embedding].shape[0])
    if _GENERATION in files:
        parse_settings(source.label, _GENERATION, files[_GENERATION])
    if role == "model" and config.flag("tie_word_embeddings") and HEAD in matched.tensors:
        _settle_head(source, config, matched, thorough)
    notes = config.notes + matched.notes
    return Checkpoint(config, tokenizer, matched.tensors, matched.linear, files | tokenizer.files, notes)


def _read_config(source: Source, role: Role) -> Config:
    if CONFIG not in source.files:
        raise RefusedError(
            f"{source.label} has no {CONFIG}. Save the model with save_pretrained, and upload all files."
        )
    config = Config(source.label, parse_settings(source.label, CONFIG, read_files(source, (CONFIG,))[CONFIG]), role)
    if role == "reward" and config.labels > 2:
        raise config.refusal(f"has {config.labels} labels. A reward model gives one score, or two (bad and good)")
    return config


def _settle_head(source: Source, config: Config, matched: Matched, thorough: bool) -> None:
    """vLLM ignores the stored head of a tied model and transformers uses it, so the artifact leaves no doubt."""
    if same_values(source, matched.tensors[HEAD], matched.tensors[matched.embedding], thorough):
        del matched.tensors[HEAD]
    else:
        config.document["tie_word_embeddings"] = False
        matched.notes.append(f"config.json ties {HEAD} to the embeddings, but the stored head differs, and is kept.")
