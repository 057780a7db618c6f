"""What a model's own small files say about how to prompt it."""

import json
from dataclasses import dataclass
from typing import Any

from checks.preflight.chat_trial import try_template
from checks.preflight.looking import context_of, read_small_file
from cli.init.templates import derive
from storage.source import Source, read_whole
from submission.chat.sandbox import TemplateError
from submission.chat.thoughts import ROOM_FOR_REASONING
from submission.errors import RefusedError
from submission.platform import Limits
from submission.spec import Formatter, GenerationParams

_TOKEN_NAMES = ("bos_token", "eos_token", "unk_token", "pad_token")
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
    sizes = _sizes(config := _document(source, "config.json"), limits)
    tokenizer = _document(source, "tokenizer_config.json")
    template = _chat_template(source, tokenizer)
    if not template:
        note = "This model has no chat template, so these are plain-text templates, as suit a base model."
        return Suggestion(Formatter(), GenerationParams(**sizes), (note,))
    tokens = _special_tokens(_document(source, "special_tokens_map.json")) | _special_tokens(tokenizer)
    try:
        tried = try_template(template, tokens, {}, "model")
    except TemplateError as error:
        note = f"The model's chat template {error}. These are plain-text templates: replace them with the model's own."
        return Suggestion(Formatter(), GenerationParams(**sizes), (note,))
    notes, arguments = ["The model's own chat template is used.", *tried.notes], {}
    if tried.can_stop_reasoning:
        arguments = {"enable_thinking": False}
        notes.append("Its reasoning is switched off. To have it think first, allow far more max_output_tokens.")
    elif tried.reasons:
        sizes = _sizes(config, limits, ROOM_FOR_REASONING)
        notes.append("It reasons before it replies. That is left out of the reply, but counts for max_output_tokens.")
    words = [*_turn_ends(template, tokens), tokens.get("eos_token", ""), *_end_tokens(source, tokenizer)]
    stops = tuple(dict.fromkeys(word for word in words if 0 < len(word) <= 200))[:_MOST_STOP_WORDS]
    formatter = Formatter.model_validate({"chat_template": True, "chat_template_kwargs": arguments})
    return Suggestion(formatter, GenerationParams(stopping_words=stops, **sizes), tuple(notes))


def _turn_ends(template: str, tokens: dict[str, str]) -> tuple[str, ...]:
    try:
        return derive(template, tokens).stopping_words
    except TemplateError:
        return ()


def _document(source: Source, name: str) -> dict[str, Any]:
    if name not in source.files:
        return {}
    try:
        document = json.loads(read_small_file(source, name))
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


def _sizes(config: dict[str, Any], limits: Limits, output_tokens: int | None = None) -> dict[str, Any]:
    """The defaults, cut to the platform's limits, and so that prompt and reply fit the model's context together."""
    usual = GenerationParams(max_output_tokens=output_tokens) if output_tokens else GenerationParams()
    sizes = {name: min(getattr(usual, name), getattr(limits, name)) for name in _LIMITED}
    context = context_of(config) or 0
    if context >= _SMALLEST_CONTEXT:
        sizes["max_output_tokens"] = min(sizes["max_output_tokens"], context // 4)
        sizes["max_input_tokens"] = min(sizes["max_input_tokens"], context - sizes["max_output_tokens"])
    return sizes
