"""The settings that `slipway init` suggests for a model, read from its config, tokenizer files and chat template."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from checks.preflight.stop_words import infer_stop_words
from checks.preflight.template_trial import try_template
from quantize.adapters.source import open_model
from quantize.architectures.families import max_context
from quantize.formats.small_files import read_files
from quantize.formats.tokenizer_files import token_text
from storage.source import Source, read_small_file
from submission.chat.reasoning import MIN_REASONING_TOKENS
from submission.chat.sandbox import TemplateError
from submission.errors import RefusedError
from submission.platform import Limits
from submission.spec import Formatter, GenerationParams

_TOKEN_NAMES = ("bos_token", "eos_token", "unk_token", "pad_token")
_LIMITED_PARAMS = ("best_of", "max_input_tokens", "max_output_tokens")
_MIN_CONTEXT = 32
_MAX_STOP_WORDS = 8


@dataclass(frozen=True)
class SuggestedSettings:
    formatter: Formatter
    params: GenerationParams
    # Where the templates came from, and what the user should know about them.
    notes: tuple[str, ...]


def suggest_settings(
    repo: str, revision: str, *, base: str | None, base_revision: str, token: str | None, limits: Limits
) -> SuggestedSettings:
    """Chooses a formatter, stop words and token limits for a model, or for an adapter merged into `base`."""
    source = open_model(repo, revision, token, base, base_revision)
    if "config.json" not in source.files:
        raise RefusedError(f"{source.label} has no config.json, so it is not a transformers checkpoint. Name one.")
    sizes = _size_params(config := _read_json(source, "config.json"), limits)
    tokenizer = _read_json(source, "tokenizer_config.json")
    template = _chat_template(source, tokenizer)
    if not template:
        note = "This model has no chat template, so these are plain-text templates, as suit a base model."
        return SuggestedSettings(Formatter(), GenerationParams(**sizes), (note,))
    tokens = _special_tokens(_read_json(source, "special_tokens_map.json")) | _special_tokens(tokenizer)
    try:
        behavior = try_template(template, tokens, {}, "model")
    except TemplateError as error:
        note = f"The model's chat template {error}. These are plain-text templates: replace them with the model's own."
        return SuggestedSettings(Formatter(), GenerationParams(**sizes), (note,))
    notes, arguments = ["The model's own chat template is used.", *behavior.notes], {}
    if behavior.can_stop_reasoning:
        arguments = {"enable_thinking": False}
        notes.append("Its reasoning is switched off. To have it think first, allow far more max_output_tokens.")
    elif behavior.reasons:
        sizes = _size_params(config, limits, MIN_REASONING_TOKENS)
        notes.append("It reasons before it replies. The reasoning is hidden, but counts towards max_output_tokens.")
    words = [tokens.get("eos_token", ""), *_end_tokens(source, tokenizer)]
    with suppress(TemplateError):
        words = [*infer_stop_words(template, tokens), *words]
    stops = tuple(dict.fromkeys(word for word in words if 0 < len(word) <= 200))[:_MAX_STOP_WORDS]
    formatter = Formatter.model_validate({"chat_template": True, "chat_template_kwargs": arguments})
    return SuggestedSettings(formatter, GenerationParams(stopping_words=stops, **sizes), tuple(notes))


def _read_json(source: Source, name: str) -> dict[str, Any]:
    if name not in source.files:
        return {}
    try:
        document = json.loads(read_files(source, (name,))[name])
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise RefusedError(f"{name} of {source.label} is not a JSON object. Upload it again.")
    return document


def _chat_template(source: Source, tokenizer: dict[str, Any]) -> str | None:
    """Looks in the three places where versions of transformers have stored the template, the newest first."""
    if "chat_template.jinja" in source.files:
        return read_small_file(source, "chat_template.jinja").decode("utf-8-sig", errors="replace")
    template = tokenizer.get("chat_template") or _read_json(source, "chat_template.json").get("chat_template")
    if isinstance(template, list):
        named = (entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default")
        template = next(named, {}).get("template")
    return template if isinstance(template, str) else None


def _special_tokens(document: dict[str, Any]) -> dict[str, str]:
    return {name: text for name in _TOKEN_NAMES if (text := _printable_text(document.get(name)))}


def _printable_text(token: object) -> str:
    text = token_text(token) or ""
    return text if text.isprintable() else ""


def _end_tokens(source: Source, tokenizer: dict[str, Any]) -> list[str]:
    """Returns the tokens at which the model's generation_config.json stops."""
    ids, added = _read_json(source, "generation_config.json").get("eos_token_id"), tokenizer.get("added_tokens_decoder")
    if not isinstance(added, dict):
        return []
    return [_printable_text(added.get(str(number))) for number in (ids if isinstance(ids, list) else [ids])]


def _size_params(config: dict[str, Any], limits: Limits, output_tokens: int | None = None) -> dict[str, Any]:
    """Returns the default sizes, lowered to the platform's limits and so that prompt and reply fit the context."""
    defaults = GenerationParams(max_output_tokens=output_tokens) if output_tokens else GenerationParams()
    sizes = {name: min(getattr(defaults, name), getattr(limits, name)) for name in _LIMITED_PARAMS}
    context = max_context(config) or 0
    if context >= _MIN_CONTEXT:
        sizes["max_output_tokens"] = min(sizes["max_output_tokens"], context // 4)
        sizes["max_input_tokens"] = min(sizes["max_input_tokens"], context - sizes["max_output_tokens"])
    return sizes
