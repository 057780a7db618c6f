"""Tells the control tokens that a chat template wrote from those that a user typed.

A template may split and join its input, so the chat is rendered twice: once unchanged, for the text, and once with
marks around everything that could become a control token, to see where those end up.
"""

import re
from collections.abc import Callable, Collection
from typing import Any

from submission.prompts.tagged_text import TaggedText

# The marks are Unicode noncharacters. They go around a whole control token, and before what may be the start of one.
_BEFORE, _AFTER, _START = _MARKS = "\ufdd0\ufdd1\ufdd2"
# Matches a mark, also in the escaped form that `tojson` or printing a dictionary gives it.
_MARK = re.compile(r"([\ufdd0-\ufdd2])|\\ufdd([0-2])")


class ControlTokenTracker:
    def __init__(self, controls: Collection[str]) -> None:
        tokens = "|".join(map(re.escape, sorted(filter(None, controls), key=len, reverse=True))) or "(?!)"
        # Letters and spaces are left out: they are in every message, and no real token that starts so can be forged.
        starts = "".join({re.escape(token[0]) for token in controls if token[:1].strip() and not token[0].isalnum()})
        self._token = re.compile(tokens)
        self._suspect = re.compile(f"(?P<whole>{tokens})|[{starts}{_MARKS}]")

    def render_tagged(self, render: Callable[[Any], str], variables: Any) -> TaggedText:
        """Returns `render(variables)`, in which only the template's own control tokens are trusted."""
        text, marked = render(variables), self._add_marks(variables)
        found = list(self._token.finditer(text))
        from_template = [True] * len(found)
        if marked != variables:
            marked_text, marks = _without_marks(render(marked))
            marked_tokens = list(self._token.finditer(marked_text))
            from_template = [not _is_marked(match, marks) for match in marked_tokens]
            # If the two differ, the template reacted to a user's token. Marks prevent that, so the marked text is used.
            if [match[0] for match in marked_tokens] != [match[0] for match in found]:
                text, found = marked_text, marked_tokens
        origin = bytearray(b"\1" * len(text))
        for match, is_trusted in zip(found, from_template, strict=True):
            if is_trusted:
                origin[match.start() : match.end()] = bytes(len(match[0]))
        return TaggedText(text, bytes(origin))

    def _add_marks(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._add_marks(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._add_marks(item) for item in value]
        return self._suspect.sub(_mark, value) if isinstance(value, str) else value


def _mark(match: re.Match[str]) -> str:
    if match["whole"]:
        return f"{_BEFORE}{match[0]}{_AFTER}"
    return "\ufffd" if match[0] in _MARKS else f"{_START}{match[0]}"


def _without_marks(marked: str) -> tuple[str, dict[int, str]]:
    """Returns the text without marks, and the marks that stood before each of its positions."""
    marks: dict[int, str] = {}
    removed = 0
    for match in _MARK.finditer(marked):
        position = match.start() - removed
        marks[position] = marks.get(position, "") + (match[1] or _MARKS[int(match[2])])
        removed += len(match[0])
    return _MARK.sub("", marked), marks


def _is_marked(token: re.Match[str], marks: dict[int, str]) -> bool:
    """Returns whether a user typed the token. A lone mark, left where a template split a message, does not count."""
    before, after = marks.get(token.start(), ""), marks.get(token.end(), "")
    is_whole = before.endswith(_BEFORE) and after.startswith(_AFTER)
    return is_whole or _START in before or any(position in marks for position in range(token.start() + 1, token.end()))
