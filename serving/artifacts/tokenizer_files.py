"""Reads an artifact's tokenizer files."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from quantize.architectures.families import text_settings
from quantize.formats.tokenizer_files import token_text
from quantize.introspection import tokenizer_info
from quantize.introspection.tokenizer_info import TOKENIZER_INPUTS, TokenizerInfo
from serving.artifacts.checkpoint import read_json
from serving.tokenizer import ModelTokenizer, TokenizerDescription, added_token
from submission.errors import RefusedError

log = logging.getLogger(__name__)


def load_tokenizer(folder: Path, *, add_closing_tokens: bool = False, templates: Sequence[str] = ()) -> ModelTokenizer:
    """Loads the tokenizer in `folder` as `AutoTokenizer` would."""
    description = describe_tokenizer(folder)
    return ModelTokenizer.from_description(description, add_closing_tokens=add_closing_tokens, templates=templates)


def describe_tokenizer(folder: Path) -> TokenizerDescription:
    try:
        info = _load_files(folder)
    except Exception as error:  # tokenizers raises nothing more specific
        raise RefusedError(f"The tokenizer in {folder} cannot be read: {error}") from None
    size = text_settings(read_json(folder / "config.json")).get("vocab_size")
    return TokenizerDescription(
        info.backend, info.special_tokens, info.chat_template, info.splits_special_tokens, info.opens_with, size
    )


def round_trip_as_saved(folder: Path, text: str) -> str | None:
    """Encodes and decodes with tokenizer.json as saved, without transformers' changes. Returns None on failure."""
    try:
        saved = Tokenizer.from_file(str(folder / "tokenizer.json"))
        saved.no_truncation()
        saved.no_padding()
        return str(saved.decode(saved.encode(text, add_special_tokens=False).ids))
    except Exception:  # tokenizers raises nothing more specific
        return None


def _load_files(folder: Path) -> TokenizerInfo:
    files = {name: (folder / name).read_bytes() for name in TOKENIZER_INPUTS if (folder / name).exists()}
    try:
        return tokenizer_info.load_tokenizer("The model", files)
    except RefusedError as error:
        if "tokenizer.json" not in files:
            raise
        # Preflight refuses such a tokenizer, but an artifact that an earlier release served must still start.
        log.warning("%s Its tokenizer.json is used as it is.", error)
        return _load_as_saved(files["tokenizer.json"], read_json(folder / "tokenizer_config.json"))


def _load_as_saved(document: bytes, settings: dict[str, Any]) -> TokenizerInfo:
    backend = Tokenizer.from_buffer(document)
    listed = sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_tokens([added_token(token) for _, token in listed if token["content"] not in known])
    named = {name: text for name in ("bos_token", "eos_token") if (text := token_text(settings.get(name)))}
    bos = named.get("bos_token") if settings.get("add_bos_token") else None
    return TokenizerInfo(backend.to_str(), named, opens_with=bos)
