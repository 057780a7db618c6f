"""Text for a comment on GitHub.

Whatever an outsider could have written appears only in code spans and fences. There it cannot become markup, a link,
an image or a mention.
"""

import re

from submission.escaping import escaped

# GitHub refuses a comment of more than 65,536 characters.
MOST_BYTES = 60_000
_LONGEST_LINE = 600


def code(text: str) -> str:
    line = _line(text)
    ticks = "`" * (_longest_ticks(line) + 1)
    padding = " " if line.strip("` ") != line or not line else ""
    return f"{ticks}{padding}{line}{padding}{ticks}"


def fence(lines: list[str], language: str = "text") -> str:
    text = "\n".join(map(_line, lines))
    ticks = "`" * max(3, _longest_ticks(text) + 1)
    return f"{ticks}{language}\n{text}\n{ticks}"


def _line(text: str) -> str:
    line = escaped(text[: _LONGEST_LINE + 1])
    # Parsers put a limit on the backticks around a code span.
    line = re.sub("`{16,}", lambda run: r"\x60" * len(run[0]), line)
    return line if len(line) <= _LONGEST_LINE else line[:_LONGEST_LINE] + "…"


def _longest_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
