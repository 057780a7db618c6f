"""What a template would silently leave out, and the form in which it takes that."""

from dataclasses import dataclass
from typing import Any

from submission.chat.sandbox import RejectionError, Render

_PROBE = "7391046825"


@dataclass(frozen=True)
class Habits:
    # That of a multimodal model may read a message only as a list of parts, as its processor gives them.
    wants_parts: bool = False
    # Where it does not know the role, a developer's message is given as the system's.
    knows_developer: bool = True

    @classmethod
    def of(cls, render: Render) -> "Habits":
        parts = not cls()._writes(render, "user") and cls(wants_parts=True)._writes(render, "user")
        return cls(parts, cls(parts)._writes(render, "developer"))

    def shows_tools(self, render: Render) -> bool:
        """Whether the template would tell the model of the tools that a request offers."""
        parameters = {"type": "object", "properties": {}, "required": []}
        tool = {"type": "function", "function": {"name": _PROBE, "description": "A tool.", "parameters": parameters}}
        try:
            return _PROBE in render({"messages": [self.suited({"role": "user", "content": "a"})], "tools": [tool]})
        except RejectionError:
            return True

    def suited(self, message: dict[str, str]) -> dict[str, Any]:
        role, text = message["role"], message["content"]
        role = "system" if role == "developer" and not self.knows_developer else role
        return {**message, "role": role, "content": [{"type": "text", "text": text}] if self.wants_parts else text}

    def _writes(self, render: Render, role: str) -> bool:
        messages = [{"role": role, "content": _PROBE}, *[{"role": "user", "content": "a"}] * (role != "user")]
        try:
            return _PROBE in render({"messages": [self.suited(message) for message in messages]})
        except RejectionError:
            return False
