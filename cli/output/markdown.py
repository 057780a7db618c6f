"""Markdown for GitHub comments.

Untrusted text goes only into code spans and blocks, where it cannot become markup, a link, an image or a mention.
"""

import re

from submission.escaping import escaped

# GitHub refuses a comment of more than 65,536 characters.
MAX_COMMENT_BYTES = 60_000
_MAX_LINE_LENGTH = 600


def code_span(text: str) -> str:
    line = _safe_line(text)
    ticks = "`" * (_longest_backtick_run(line) + 1)
    padding = " " if line.strip("` ") != line or not line else ""
    return f"{ticks}{padding}{line}{padding}{ticks}"


def code_block(lines: list[str], language: str = "text") -> str:
    text = "\n".join(map(_safe_line, lines))
    ticks = "`" * max(3, _longest_backtick_run(text) + 1)
    return f"{ticks}{language}\n{text}\n{ticks}"


def _safe_line(text: str) -> str:
    line = escaped(text[: _MAX_LINE_LENGTH + 1])
    # Parsers put a limit on the backticks around a code span.
    line = re.sub("`{16,}", lambda run: r"\x60" * len(run[0]), line)
    return line if len(line) <= _MAX_LINE_LENGTH else line[:_MAX_LINE_LENGTH] + "…"


def _longest_backtick_run(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
