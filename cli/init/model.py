"""What a model's own small files say about how to prompt it."""

import json
from dataclasses import dataclass
from typing import Any

from cli.init.sandbox import TemplateError
from cli.init.templates import derive
from storage.source import Source, read_whole
from submission.errors import RefusedError
from submission.platform import Limits
from submission.spec import Formatter, GenerationParams

_TOKEN_NAMES = ("bos_token", "eos_token", "unk_token", "pad_token")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions")
_LIMITED = ("best_of", "max_input_tokens", "max_output_tokens")
_SMALLEST_CONTEXT = 32
_MOST_STOP_WORDS = 8


@dataclass(frozen=True)
class Suggestion:
    formatter: Formatter
    params: GenerationParams
    # Where the templates came from, and what the user should know about them.
    notes: tuple[str, ...]


def suggest(source: Source, limits: Limits) -> Suggestion:
    if "config.json" not in source.files:
        raise RefusedError(f"{source.label} has no config.json, so it is not a transformers checkpoint. Name one.")
    sizes = _sizes(_document(source, "config.json"), limits)
    tokenizer = _document(source, "tokenizer_config.json")
    template = _chat_template(source, tokenizer)
    if not template:
        note = "This model has no chat template, so these are plain-text templates, as suit a base model."
        return Suggestion(Formatter(), GenerationParams(**sizes), (note,))
    tokens = _special_tokens(_document(source, "special_tokens_map.json")) | _special_tokens(tokenizer)
    try:
        derived = derive(template, tokens)
    except TemplateError as error:
        note = f"The model's chat template {error}. These are plain-text templates: replace them with the model's own."
        return Suggestion(Formatter(), GenerationParams(**sizes), (note,))
    words = [*derived.stopping_words, tokens.get("eos_token", ""), *_end_tokens(source, tokenizer)]
    stops = tuple(dict.fromkeys(word for word in words if 0 < len(word) <= 200))[:_MOST_STOP_WORDS]
    notes = ("Derived from the model's chat template.", *derived.notes)
    return Suggestion(derived.formatter, GenerationParams(stopping_words=stops, **sizes), notes)


def _document(source: Source, name: str) -> dict[str, Any]:
    if name not in source.files:
        return {}
    try:
        document = json.loads(read_whole(source, name))
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise RefusedError(f"{name} of {source.label} is not a JSON object. Upload it again.")
    return document


def _chat_template(source: Source, tokenizer: dict[str, Any]) -> str | None:
    """From the three places where transformers has kept it, the newest first."""
    if "chat_template.jinja" in source.files:
        return read_whole(source, "chat_template.jinja").decode("utf-8-sig", errors="replace")
    found = tokenizer.get("chat_template") or _document(source, "chat_template.json").get("chat_template")
    if isinstance(found, list):
        named = (entry for entry in found if isinstance(entry, dict) and entry.get("name") == "default")
        found = next(named, {}).get("template")
    return found if isinstance(found, str) else None


def _special_tokens(document: dict[str, Any]) -> dict[str, str]:
    return {name: text for name in _TOKEN_NAMES if (text := _token_text(document.get(name)))}


def _token_text(token: object) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) and text.isprintable() else ""


def _end_tokens(source: Source, tokenizer: dict[str, Any]) -> list[str]:
    """The tokens at which the model's own generation settings stop."""
    ids, added = _document(source, "generation_config.json").get("eos_token_id"), tokenizer.get("added_tokens_decoder")
    if not isinstance(added, dict):
        return []
    return [_token_text(added.get(str(number))) for number in (ids if isinstance(ids, list) else [ids])]


def _sizes(config: dict[str, Any], limits: Limits) -> dict[str, Any]:
    """The defaults, cut to the platform's limits, and so that prompt and reply fit the model's context together."""
    usual = GenerationParams()
    sizes = {name: min(getattr(usual, name), getattr(limits, name)) for name in _LIMITED}
    nested = config.get("text_config")
    settings = config | nested if isinstance(nested, dict) else config
    context = next((settings[key] for key in _CONTEXT_KEYS if isinstance(settings.get(key), int)), 0)
    if context >= _SMALLEST_CONTEXT:
        sizes["max_output_tokens"] = min(sizes["max_output_tokens"], context // 4)
        sizes["max_input_tokens"] = min(sizes["max_input_tokens"], context - sizes["max_output_tokens"])
    return sizes
