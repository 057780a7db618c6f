"""A trial of a model's chat template, which renders typical conversations as the predictor would."""

import json
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

from checks.preflight.vocabulary import check_scorable
from quantize.checkpoint import CONFIG, read_config
from quantize.formats.small_files import dump_json, read_files
from quantize.formats.tensors import brief
from quantize.formats.tokenizer_files import TokenizerFiles
from quantize.introspection.client import run_query
from quantize.introspection.tokenizer_info import TOKENIZER_INPUTS, load_tokenizer
from storage.source import Source
from submission.chat.formatter import ChatFormatter
from submission.chat.reasoning import ReasoningParser
from submission.chat.sandbox import RenderError, SandboxedTemplate, TemplateError
from submission.errors import RefusedError
from submission.facts import TemplateTrial
from submission.prompts.prompt import Conversation, HistoryMessage
from submission.spec import FORMATTER_FIELD, Role

# The limit for the whole trial. Real templates take a few tenths of a second.
_CPU_SECONDS = 4.0
_MEMORY, _NEWEST_MESSAGE = "The guide knows the old town.", "Where should we start?"


def _chat(senders: str, memory: str = "", newest: str = _NEWEST_MESSAGE) -> Conversation:
    """Builds a chat. Each letter of `senders` is an earlier message: `b` from the bot, `u` from the user."""
    names = {"b": "Guide", "u": "Guest"}
    older = (HistoryMessage(sender=names[letter], message="Good morning.") for letter in senders)
    history = (*older, HistoryMessage(sender="Guest", message=newest))
    return Conversation(memory=memory, chat_history=history, bot_name="Guide", user_name="Guest")


_TEST_CHATS = {
    "one message": _chat(""),
    "a chat with a memory": _chat("", _MEMORY),
    "a chat of several turns": _chat("ubub", _MEMORY),
    "a chat that the bot opens": _chat("b", _MEMORY),
    "a user who writes twice": _chat("ubu"),
    "a chat of 200 messages": _chat("ub" * 100, _MEMORY),
    "a long message": _chat("ub", newest=f'"Süß" 猫 {{x}} <b>\\\n{"and so on, " * 500}{_NEWEST_MESSAGE}'),
}


@dataclass(frozen=True)
class TemplateBehavior:
    # The prompt for a message of one letter.
    shortest_prompt: str
    reasons: bool  # True if the model thinks before it replies
    # True if `enable_thinking: false` turns the reasoning off.
    can_stop_reasoning: bool
    notes: tuple[str, ...]
    # The prompts for two short conversations, which show the tokens that the template writes.
    sample_prompts: tuple[str, ...]


def try_template(
    source: str, special_tokens: Mapping[str, str], arguments: Mapping[str, Any], role: Role
) -> TemplateBehavior:
    """Renders each test chat with the Jinja `source`. Raises `TemplateError` if one fails or loses its message."""
    with closing(SandboxedTemplate(source, special_tokens, _CPU_SECONDS)) as template:
        formatter, texts = ChatFormatter(template, arguments, ()), {}
        for name, chat in _TEST_CHATS.items():
            try:
                text = formatter.text(chat) if role == "model" else formatter.with_reply(chat, "Here.", 2**20)
            except TemplateError as error:
                raise TemplateError(f"{error} (for {name})") from None
            if _NEWEST_MESSAGE.lower() not in text.string.lower():
                raise TemplateError(f"leaves out the newest message (of {name})")
            texts[name] = text.string
        drops_memory = _MEMORY.lower() not in texts["a chat with a memory"].lower()
        notes = ("Its chat template leaves out system messages, so it never sees the memory.",) if drops_memory else ()
        samples = (texts["one message"], texts["a chat of several turns"])
        if role == "reward":
            return TemplateBehavior("", False, False, notes, samples)
        shortest = formatter.text(_chat("", newest="a")).string
        on, off = (_shortest_prompt_length(formatter, {"enable_thinking": switch}) for switch in (True, False))
        reasoning = ReasoningParser.from_template(source, ()).for_prompt(shortest)
        # A template reasons by default if its prompt is that of `enable_thinking: true`, and `false` changes it.
        reasons = reasoning.always_reasons or len(shortest) == on != off
        return TemplateBehavior(shortest, reasons, reasons and on != off, notes, samples)


def _shortest_prompt_length(formatter: ChatFormatter, arguments: Mapping[str, Any]) -> int:
    """Returns the shortest prompt's length, which unlike its text does not depend on the time of day."""
    try:
        return len(formatter.text(_chat("", newest="a"), arguments))
    except RenderError:
        return 0


def try_checkpoint_template(source: Source, arguments: str, role: Role) -> TemplateTrial:
    """Tries a checkpoint's template with the JSON `arguments`, and checks that its tokens have embeddings."""
    files = read_files(source, TOKENIZER_INPUTS)
    config = read_config(source, role)
    files = files | TokenizerFiles(source.label, files).files | {CONFIG: dump_json(config.document)}
    loaded, key = load_tokenizer(source.label, files), FORMATTER_FIELD[role]
    if not loaded.chat_template:
        raise RefusedError(
            f"{source.label} has no chat template, but {key}.chat_template is set. Give the five templates instead."
        )
    try:
        behavior = try_template(loaded.chat_template, loaded.special_tokens, json.loads(arguments), role)
    except TemplateError as error:
        raise RefusedError(
            f"{source.label}: its chat template {error}. Repair it, or give {key} the five templates instead."
        ) from None
    texts = [*behavior.sample_prompts, behavior.shortest_prompt]
    *_, shortest = rows = run_query("encoding", source.label, tokenizer_json=loaded.backend, texts=texts)
    if (largest := max(index for ids in rows for index in (0, *ids))) >= (size := config.size("vocab_size")) > 0:
        token = Tokenizer.from_str(loaded.backend).id_to_token(largest)
        raise RefusedError(
            f"{source.label}: its chat template writes the token {brief(token)} (id {largest:,}), but the model has "
            f"only {size:,} embeddings. Call resize_token_embeddings before training and saving, or give {key} the "
            "five templates instead."
        )
    check_scorable(config, rows[0], "its chat template")
    return TemplateTrial(
        arguments=arguments, shortest_prompt=len(shortest), reasons=behavior.reasons, notes=behavior.notes
    )
