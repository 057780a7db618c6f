"""A message as OpenAI's protocol writes it."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict

from submission.model import Model
from submission.prompt import Name


def _flattened(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only text parts are supported")
    return "".join(part["text"] for part in content)


class ChatMessage(Model):
    model_config = ConfigDict(extra="ignore")

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_flattened)] = ""
    name: Name | None = None
