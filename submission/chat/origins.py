"""Which control tokens in a template's text the template wrote itself.

A template may cut up and join what it is given, so the chat is rendered twice: as it is, for the text, and with marks
around all that could become a control token, to see where those end up.
"""

import re
from collections.abc import Callable, Collection
from typing import Any

from submission.prompts.text import Text

# Noncharacters: before and after a whole control token, and before what may be the start of one.
_BEFORE, _AFTER, _START = _MARKS = "\ufdd0\ufdd1\ufdd2"
# `tojson` and printing a whole message may spell them out.
_MARK = re.compile(r"([\ufdd0-\ufdd2])|\\ufdd([0-2])")


class Origins:
    def __init__(self, controls: Collection[str]) -> None:
        tokens = "|".join(map(re.escape, sorted(filter(None, controls), key=len, reverse=True))) or "(?!)"
        # A letter or a space would be marked in every message, though no real token that starts so can be forged.
        starts = "".join({re.escape(token[0]) for token in controls if token[:1].strip() and not token[0].isalnum()})
        self._token = re.compile(tokens)
        self._suspect = re.compile(f"(?P<whole>{tokens})|[{starts}{_MARKS}]")

    def rendered(self, render: Callable[[Any], str], given: Any) -> Text:
        """`render(given)`, in which all counts as typed but the template's own control tokens."""
        text, marked = render(given), self._marked(given)
        found = list(self._token.finditer(text))
        written = [True] * len(found)
        if marked != given:
            other, marks = _without_marks(render(marked))
            theirs = list(self._token.finditer(other))
            written = [not _is_marked(match, marks) for match in theirs]
            # The typed token steered the template, so the text is the one in which it could not.
            if [match[0] for match in theirs] != [match[0] for match in found]:
                text, found = other, theirs
        origin = bytearray(b"\1" * len(text))
        for match, is_written in zip(found, written, strict=True):
            if is_written:
                origin[match.start() : match.end()] = bytes(len(match[0]))
        return Text(text, bytes(origin))

    def _marked(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._marked(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._marked(item) for item in value]
        return self._suspect.sub(_mark, value) if isinstance(value, str) else value


def _mark(match: re.Match[str]) -> str:
    if match["whole"]:
        return f"{_BEFORE}{match[0]}{_AFTER}"
    return "\ufffd" if match[0] in _MARKS else f"{_START}{match[0]}"


def _without_marks(marked: str) -> tuple[str, dict[int, str]]:
    """The text, and the marks that stood before each of its positions."""
    marks: dict[int, str] = {}
    removed = 0
    for match in _MARK.finditer(marked):
        place = match.start() - removed
        marks[place] = marks.get(place, "") + (match[1] or _MARKS[int(match[2])])
        removed += len(match[0])
    return _MARK.sub("", marked), marks


def _is_marked(token: re.Match[str], marks: dict[int, str]) -> bool:
    """A template that splits a message at a token leaves a lone mark, which may come to touch one of its own."""
    before, after = marks.get(token.start(), ""), marks.get(token.end(), "")
    is_whole = before.endswith(_BEFORE) and after.startswith(_AFTER)
    return is_whole or _START in before or any(place in marks for place in range(token.start() + 1, token.end()))
