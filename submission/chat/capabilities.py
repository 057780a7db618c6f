"""Probes for the message forms that a chat template would silently drop, and adapts messages to avoid them."""

from dataclasses import dataclass
from typing import Any

from submission.chat.sandbox import Render, RenderError

_PROBE = "7391046825"  # a text that no template contains or alters


@dataclass(frozen=True)
class TemplateCapabilities:
    # A multimodal model's template may read a message's content only as a list of parts.
    needs_parts: bool = False
    # Without this role, a developer message is passed as a system message.
    has_developer_role: bool = True

    @classmethod
    def probe(cls, render: Render) -> "TemplateCapabilities":
        parts = not cls()._renders_role(render, "user") and cls(needs_parts=True)._renders_role(render, "user")
        return cls(parts, cls(parts)._renders_role(render, "developer"))

    def renders_tools(self, render: Render) -> bool:
        """Returns whether the template would show the model the tools that a request offers."""
        parameters = {"type": "object", "properties": {}, "required": []}
        tool = {"type": "function", "function": {"name": _PROBE, "description": "A tool.", "parameters": parameters}}
        try:
            return _PROBE in render({"messages": [self.adapt({"role": "user", "content": "a"})], "tools": [tool]})
        except RenderError:
            return True

    def adapt(self, message: dict[str, str]) -> dict[str, Any]:
        role, text = message["role"], message["content"]
        role = "system" if role == "developer" and not self.has_developer_role else role
        return {**message, "role": role, "content": [{"type": "text", "text": text}] if self.needs_parts else text}

    def _renders_role(self, render: Render, role: str) -> bool:
        messages = [{"role": role, "content": _PROBE}, *[{"role": "user", "content": "a"}] * (role != "user")]
        try:
            return _PROBE in render({"messages": [self.adapt(message) for message in messages]})
        except RenderError:
            return False
