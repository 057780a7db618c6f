"""Reads the body of a battle, which is a chat completion's or a predict instance, and the members' answers to it."""

from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json, to_json

from http_support.request_limits import RequestAbortedError
from submission.prompts.openai_messages import ChatMessage
from submission.prompts.prompt import Conversation

_EXPECTED = "a chat completion's body, with `messages`, or a predict instance, with `chat_history`"


@dataclass(frozen=True)
class BattleRequest:
    user: str | None
    # The body that both contestants get.
    fields: dict[str, Any]

    @classmethod
    def parse(cls, body: bytes) -> "BattleRequest":
        """Refuses what no battle can be. The contestants check the rest."""
        try:
            fields = from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise RequestAbortedError(400, f"The body is not JSON: {error}.") from None
        fields = {"instances": [fields]} if isinstance(fields, str) else fields
        if not isinstance(fields, dict) or not fields.keys() & {"messages", "instances", *Conversation.model_fields}:
            raise RequestAbortedError(400, f"A battle takes {_EXPECTED}.")
        if fields.pop("stream", None) or fields.pop("n", None) not in (None, 1):
            raise RequestAbortedError(400, "A battle has two whole replies, so it takes neither `stream` nor `n`.")
        user, _ = fields.pop("user", None), fields.pop("model", None)
        if not isinstance(user, str | int | None):
            raise RequestAbortedError(400, "`user` must be a string.")
        if not fields.keys() & {"messages", "instances"}:
            fields = {"parameters": fields.pop("parameters", None), "instances": [fields]}
        if "messages" not in fields and not (isinstance(fields["instances"], list) and len(fields["instances"]) == 1):
            raise RequestAbortedError(400, "A battle takes exactly one instance.")
        return cls(None if user is None else str(user), fields)

    @property
    def is_chat(self) -> bool:
        return "messages" in self.fields

    @property
    def body(self) -> bytes:
        return to_json(self.fields)

    def path(self, channel: str) -> str:
        return "/v1/chat/completions" if self.is_chat else f"/v1/models/{channel}:predict"

    def reply_text(self, answer: bytes) -> str | None:
        """Returns None if the answer has no reply."""
        try:
            document = from_json(answer)
            if self.is_chat:
                return str(document["choices"][0]["message"]["content"])
            prediction = document["predictions"][0]
            # Some templates put a space before each reply, which would tell the contestants apart.
            return str(prediction if isinstance(prediction, str) else prediction["model_output"]).strip()
        except (ValueError, LookupError, TypeError):
            return None

    def messages(self) -> list[dict[str, str]]:
        """Returns the conversation as roles and contents. Raises ValueError if it is invalid."""
        if self.is_chat:
            turns = [(each.role, each.content) for each in map(ChatMessage.model_validate, self.fields["messages"])]
        elif isinstance(instance := self.fields["instances"][0], str):
            turns = [("user", instance)]
        else:
            chat = Conversation.model_validate(instance)
            turns = [("system", text) for text in (chat.memory, chat.prompt) if text]
            turns += [("assistant" if t.sender == chat.bot_name else "user", t.message) for t in chat.chat_history]
        return [{"role": role, "content": content} for role, content in turns]


def error_text(answer: bytes) -> str:
    """Returns the message of a predictor's error, in either of its formats."""
    try:
        error = from_json(answer)["error"]
        return str(error if isinstance(error, str) else error["message"])
    except (ValueError, LookupError, TypeError):
        return "The contestants refuse the request."
