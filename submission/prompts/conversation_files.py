"""Reads a file of conversations for the stress check or a comparison: `:predict` instances, or OpenAI messages."""

import json
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from submission.base_model import FrozenModel
from submission.errors import SlipwayError
from submission.parsing.documents import read_text
from submission.prompts.openai_messages import ChatMessage
from submission.prompts.prompt import SYSTEM_ROLES, Conversation, HistoryMessage

_PROBLEMS_SHOWN = 5
_ANY: TypeAdapter[Any] = TypeAdapter(Any, config=ConfigDict(defer_build=True))


class OpenAIConversation(FrozenModel):
    """A line of an OpenAI fine-tuning file, or the body of a chat request."""

    model_config = ConfigDict(extra="ignore")

    messages: list[ChatMessage] = Field(min_length=1)

    @model_validator(mode="after")
    def _require_user_message(self) -> Self:
        if not any(message.role == "user" for message in self.messages):
            raise ValueError("messages has no user message")
        return self

    def conversation(self) -> Conversation:
        """Returns the conversation up to the user's last message, since the model is to write what follows."""
        roles = [message.role for message in self.messages]
        first = next(number for number, role in enumerate(roles) if role not in SYSTEM_ROLES)
        turns = self.messages[first : len(roles) - roles[::-1].index("user")]
        defaults, names = Conversation(), {message.role: message.name for message in self.messages if message.name}
        bot, user = names.get("assistant", defaults.bot_name), names.get("user", defaults.user_name)
        if bot == user:
            bot, user = defaults.bot_name, defaults.user_name
        return Conversation(
            memory="\n".join(message.content for message in self.messages[:first]),
            prompt=None,
            chat_history=tuple(
                HistoryMessage(sender=bot if t.role == "assistant" else user, message=t.content) for t in turns
            ),
            bot_name=bot,
            user_name=user,
        )


def parse_conversation(data: Any) -> Conversation:
    if isinstance(data, dict) and "messages" in data:
        return OpenAIConversation.model_validate(data).conversation()
    return Conversation.model_validate(data)


def read_conversations(path: Path) -> list[Conversation]:
    """Reads JSON Lines or one JSON array. Raises a `ValueError` whose text follows the file's name in a sentence."""
    try:
        text = read_text(path)
    except SlipwayError as error:
        raise ValueError(f"cannot be used: {error}") from None
    conversations, problems = [], []
    for location, item in _split_items(text):
        try:
            conversations.append(parse_conversation(_ANY.validate_json(item)))
        except ValidationError as error:
            problems.append(f"{location}: {_describe_error(error)}")
    if problems:
        more = [f"and {len(problems) - _PROBLEMS_SHOWN} more"] if len(problems) > _PROBLEMS_SHOWN else []
        listed = "; ".join(problems[:_PROBLEMS_SHOWN] + more)
        raise ValueError(f"must hold one conversation a line, or one array of them, but at {listed}")
    if not conversations:
        raise ValueError("holds no conversation")
    return conversations


def _split_items(text: str) -> list[tuple[str, str]]:
    """Returns the location and the JSON text of each conversation."""
    # Not splitlines(): a JSON string may hold U+2028 and its like as they are.
    lines = [(f"line {number}", line) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    try:
        whole = _ANY.validate_json(text)
    except ValidationError as error:
        if lines and lines[0][1].strip().startswith("[") and not lines[0][1].strip().endswith("]"):
            raise ValueError(f"is not a JSON array: {error.errors()[0]['ctx']['error']}") from None
        return lines
    if not isinstance(whole, list):
        return [(lines[0][0], text)]
    if whole and isinstance(whole[0], dict) and "role" in whole[0]:
        whole = [{"messages": whole}]
    return [(f"item {number}", json.dumps(item)) for number, item in enumerate(whole, start=1)]


def _describe_error(error: ValidationError) -> str:
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return f"not JSON ({first['ctx']['error'].replace('line 1 ', '')})"
    field = ".".join(str(part) for part in first["loc"])
    if first["type"] == "extra_forbidden":
        return f"{field[:60]!r} is not one of {', '.join(Conversation.model_fields)}, or messages"
    message = first["msg"].removeprefix("Value error, ").lower()
    return f"{field}: {message}" if field else message if first["type"] == "value_error" else "not a JSON object"
