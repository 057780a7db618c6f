"""A chat message in OpenAI's format, with its content parts joined into one text."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict

from submission.base_model import FrozenModel
from submission.prompts.prompt import SpeakerName

_TEXT_TYPES = ("text", "input_text", "output_text")
# The keys that hold media. vLLM accepts them even in a part that has no `type`.
_MEDIA = ("image_url", "image_embeds", "audio_url", "audio_embeds", "input_audio", "video_url", "file")


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    # vLLM too puts each part on a line of its own.
    return "\n".join(filter(None, map(_part_text, content)))


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, dict) else type(part).__name__
    if kind not in _TEXT_TYPES:
        raise ValueError(f"only text parts are supported, and this has one of the type {str(kind)[:40]!r}")
    media = [key for key in _MEDIA if part.get(key)]
    if media or not isinstance(part.get("text"), str):
        raise ValueError(f"only text parts are supported, and this has one with {media[0] if media else 'no text'}")
    return str(part["text"])


class ChatMessage(FrozenModel):
    model_config = ConfigDict(extra="ignore")

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_join_parts)] = ""
    name: SpeakerName | None = None
