"""Renders a chat template for several chats at once."""

from typing import Any

from submission.chat.sandbox import RejectionError, Template, TemplateError

__all__ = ["CPU_SECONDS", "TemplateError", "render_all"]

CPU_SECONDS = 5


def render_all(template: str, contexts: dict[str, dict[str, Any]]) -> dict[str, str]:
    """The template's text for each context. Those that it rejects are left out, unless it rejects all."""
    texts, rejections = {}, []
    with Template(template, {}) as sandboxed, sandboxed.renderer(CPU_SECONDS) as render:
        for name, context in contexts.items():
            try:
                texts[name] = render(context)
            except RejectionError as error:
                rejections.append(error)
    if rejections and not texts:
        raise rejections[0]
    return texts
