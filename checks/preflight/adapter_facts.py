"""Decides whether a LoRA can be served unmerged, on an engine that has its base's weights and tokenizer."""

import json
from typing import Any

from quantize.adapters.source import AdapterSource
from quantize.artifact.unmerged import UnmergedAdapter, merge_reason
from quantize.checkpoint import CONFIG, Checkpoint
from quantize.formats.small_files import parse_object, read_files
from quantize.formats.tokenizer_files import TOKENIZER_FILES, TokenizerFiles
from quantize.introspection.tokenizer_info import TokenizerInfo, load_tokenizer
from submission.errors import RefusedError
from submission.facts import AdapterFacts
from submission.settings.serving import TokenizerChanges

_GENERATION_CONFIG = "generation_config.json"
# A predictor is given the changes in an environment variable.
_MAX_CHANGES_BYTES = 2**15


def inspect_adapter(
    source: AdapterSource, checkpoint: Checkpoint, config: bytes, tokenizer: TokenizerInfo
) -> tuple[AdapterFacts | None, str | None]:
    """Returns the facts of the unmerged form, or else the reason why there is none. `config` is the merged model's."""
    if reason := merge_reason(source, checkpoint):
        return None, reason
    changes = TokenizerChanges()
    if source.adapter_files.keys() & {*TOKENIZER_FILES, _GENERATION_CONFIG}:
        files = read_files(source.base, (*TOKENIZER_FILES, _GENERATION_CONFIG))
        try:
            base = load_tokenizer(source.base.label, files | TokenizerFiles("", files).files | {CONFIG: config})
        except RefusedError:
            return None, "its base has no usable tokenizer"
        if _encoding_rules(tokenizer, checkpoint.embedding[1]) != _encoding_rules(base, checkpoint.embedding[1]):
            return None, "its tokenizer encodes text differently from its base's"
        own_ends, base_ends = _end_tokens(tokenizer, checkpoint.files), _end_tokens(base, files)
        changes = TokenizerChanges(
            chat_template=None if tokenizer.chat_template == base.chat_template else tokenizer.chat_template,
            special_tokens=None if tokenizer.special_tokens == base.special_tokens else tokenizer.special_tokens,
            end_tokens=tuple(sorted(token for token in own_ends - base_ends if 0 <= token < checkpoint.embedding[1])),
        )
    if len(changes.model_dump_json().encode()) > _MAX_CHANGES_BYTES:
        return None, f"its chat template is longer than {_MAX_CHANGES_BYTES // 1024} KiB"
    adapter = UnmergedAdapter.from_checkpoint(checkpoint)
    sizes = {"rank": adapter.rank, "artifact_bytes": adapter.size, "source_bytes": adapter.source_bytes}
    return AdapterFacts(**sizes, tokenizer_changes=changes), None


def _encoding_rules(tokenizer: TokenizerInfo, embeddings: int) -> list[Any]:
    """Returns all that decides how text is encoded and decoded. A token with no embedding is never used."""
    backend = json.loads(tokenizer.backend) | {"padding": None, "truncation": None}
    backend["added_tokens"] = [token for token in backend["added_tokens"] if token["id"] < embeddings]
    return [backend, tokenizer.splits_special_tokens, tokenizer.opens_with]


def _end_tokens(tokenizer: TokenizerInfo, files: dict[str, bytes]) -> set[int]:
    """Returns the end-of-text ids of the tokenizer and of generation_config.json."""
    backend, name = json.loads(tokenizer.backend), tokenizer.special_tokens.get("eos_token")
    vocabulary = backend["model"]["vocab"]
    ids = vocabulary if isinstance(vocabulary, dict) else {piece[0]: n for n, piece in enumerate(vocabulary)}
    named = (ids | {token["content"]: token["id"] for token in backend["added_tokens"]}).get(name)
    listed = parse_object("The LoRA's base", _GENERATION_CONFIG, files.get(_GENERATION_CONFIG, b"{}")).get(
        "eos_token_id"
    )
    return {token for token in (named, *(listed if isinstance(listed, list) else [listed])) if type(token) is int}
