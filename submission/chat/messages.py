"""Converts a conversation to a chat template's messages, with fallback variants for templates that reject them."""

from collections.abc import Iterator
from itertools import groupby

from submission.prompts.prompt import SYSTEM_ROLES, Conversation, OpenAIChat, Turn

Messages = list[dict[str, str]]

_SEPARATOR = "\n\n"
_EMPTY_USER_MESSAGE = {"role": "user", "content": ""}


def split_messages(conversation: Conversation) -> tuple[Messages, Messages]:
    """Returns the leading system messages, and the rest, which is never empty."""
    if isinstance(conversation, OpenAIChat):
        turns = [turn for turn in conversation.chat_history if isinstance(turn, Turn)]
        return list(map(_from_turn, conversation.instructions)), list(map(_from_turn, turns))
    # The default names are placeholders, so the template does not get them.
    default_names = (Conversation().bot_name, Conversation().user_name)
    history = [
        _message(
            "assistant" if turn.sender == conversation.bot_name else "user",
            turn.message,
            None if turn.sender in default_names else turn.sender,
        )
        for turn in conversation.chat_history
    ]
    system = _SEPARATOR.join(filter(None, (conversation.memory, conversation.prompt)))
    return [_message("system", system, None)] if system else [], history or [_EMPTY_USER_MESSAGE]


def merge_messages(instructions: Messages) -> Messages:
    return [instructions[0] | {"content": _SEPARATOR.join(m["content"] for m in instructions)}] if instructions else []


def message_variants(instructions: Messages, history: Messages, alternate: bool) -> Iterator[Messages]:
    """Yields the messages unchanged, then ever more merged. With `alternate`, also with strictly alternating roles."""
    as_user = [message | {"role": "user"} for message in merge_messages(instructions)]
    options = [instructions + history, merge_messages(instructions) + history]
    options += [merge_messages(instructions) + _alternating(history)] * alternate
    options += [_merge_same_roles(as_user + history[:1]) + history[1:]]
    options += [_alternating(as_user + history)] * alternate
    return (option for number, option in enumerate(options) if option not in options[:number])


def _message(role: str, content: str, name: str | None) -> dict[str, str]:
    return {"role": role, "content": content} | ({"name": name} if name else {})


def _from_turn(turn: Turn) -> dict[str, str]:
    """Passes reasoning under all three names that templates use for it."""
    reasoning = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), turn.reasoning) if turn.reasoning else {}
    return _message(turn.role, turn.message, turn.name) | reasoning


def _merge_same_roles(messages: Messages) -> Messages:
    return [one for _, run in groupby(messages, lambda message: message["role"]) for one in merge_messages(list(run))]


def _alternating(history: Messages) -> Messages:
    merged = _merge_same_roles([m | {"role": "user"} if m["role"] in SYSTEM_ROLES else m for m in history])
    return merged if merged[0]["role"] == "user" else [_EMPTY_USER_MESSAGE, *merged]
