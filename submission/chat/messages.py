"""A conversation as the messages that a chat template takes, and their other forms for a template that refuses them."""

from collections.abc import Iterator
from itertools import groupby

from submission.prompts.prompt import INSTRUCTING, Chat, Conversation, Turn

Messages = list[dict[str, str]]

_APART = "\n\n"
_NO_WORDS = {"role": "user", "content": ""}


def messages_of(conversation: Conversation) -> tuple[Messages, Messages]:
    """The leading instructions, and the rest, which is never empty."""
    if isinstance(conversation, Chat):
        turns = [turn for turn in conversation.chat_history if isinstance(turn, Turn)]
        return list(map(_from_turn, conversation.instructions)), list(map(_from_turn, turns))
    # The default names only say that there are none.
    unnamed = (Conversation().bot_name, Conversation().user_name)
    history = [
        _message(
            "assistant" if turn.sender == conversation.bot_name else "user",
            turn.message,
            None if turn.sender in unnamed else turn.sender,
        )
        for turn in conversation.chat_history
    ]
    system = _APART.join(filter(None, (conversation.memory, conversation.prompt)))
    return [_message("system", system, None)] if system else [], history or [_NO_WORDS]


def as_one(instructions: Messages) -> Messages:
    return [instructions[0] | {"content": _APART.join(m["content"] for m in instructions)}] if instructions else []


def forms(instructions: Messages, history: Messages, alternate: bool) -> Iterator[Messages]:
    """As they are, and then changed more and more. With `alternate`, also so that user and assistant take turns."""
    as_user = [message | {"role": "user"} for message in as_one(instructions)]
    options = [instructions + history, as_one(instructions) + history]
    options += [as_one(instructions) + _alternating(history)] * alternate
    options += [_joined(as_user + history[:1]) + history[1:]]
    options += [_alternating(as_user + history)] * alternate
    return (option for number, option in enumerate(options) if option not in options[:number])


def _message(role: str, content: str, name: str | None) -> dict[str, str]:
    return {"role": role, "content": content} | ({"name": name} if name else {})


def _from_turn(turn: Turn) -> dict[str, str]:
    """Templates read reasoning under three names."""
    reasoning = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), turn.reasoning) if turn.reasoning else {}
    return _message(turn.role, turn.message, turn.name) | reasoning


def _joined(messages: Messages) -> Messages:
    return [one for _, run in groupby(messages, lambda message: message["role"]) for one in as_one(list(run))]


def _alternating(history: Messages) -> Messages:
    spoken = _joined([m | {"role": "user"} if m["role"] in INSTRUCTING else m for m in history])
    return spoken if spoken[0]["role"] == "user" else [_NO_WORDS, *spoken]
