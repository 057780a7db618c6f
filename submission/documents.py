"""Files as people save them, read into plain data: YAML, JSON or a pasted record, in any usual encoding."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

import yaml

from submission.errors import RefusedError, refuse
from submission.records import looks_like_record, parse_record

MAX_BYTES = 1 << 20
_MAX_DEPTH = 16
_MAX_NODES = 20_000
_KEY = re.compile(r'^[ \xa0]*+"?\w++"?:[ \xa0]*', re.MULTILINE)
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path) -> str:
    """The file's text, with `\\n` for every line end."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RefusedError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise RefusedError(f"{path} is larger than 1 MiB, which no settings need. Is it the right file?")
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise RefusedError(f"{path}, line {line}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None
    return re.sub(r"\r+\n|\r", "\n", text).lstrip("\ufeff").rstrip("\x1a")


def _encoding(data: bytes) -> str:
    for bom, encoding in _BOMS:
        if data.startswith(bom):
            return encoding
    if b"\0" in data[:2]:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8"


def parse_document(text: str, name: str, problems: list[str]) -> dict[str, Any]:
    """The mapping in `text`. Duplicate keys are added to `problems`; what cannot be read at all is refused."""
    text = _without_paste_marks(text)
    if looks_like_record(text):
        return parse_record(text, problems)
    try:
        data = _parse_json(text, problems)
    except ValueError:
        data = _parse_yaml(text, name, problems)
    if data is None:
        return {}
    if not isinstance(data, dict):
        raise RefusedError(f"{name} must hold fields, one `key: value` a line, but it holds a {type(data).__name__}.")
    return data


def _without_paste_marks(text: str) -> str:
    """Undoes what copying from a web page adds: a code fence, and no-break spaces around keys."""
    if (body := text.strip()).startswith("```") and body.endswith("\n```"):
        text = "\n" + body.partition("\n")[2].removesuffix("```")
    return _KEY.sub(lambda match: match[0].replace("\xa0", " "), text)


def _parse_json(text: str, problems: list[str]) -> Any:
    """JSON is nearly YAML, but not with tabs or escaped surrogate pairs."""
    repeated = []

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result:
                repeated.append(f"{key} is given twice: keep one")
            result[key] = value
        return result

    try:
        data = json.loads(text, object_pairs_hook=mapping)
    except RecursionError:
        raise ValueError from None
    problems += repeated
    return data


def _parse_yaml(text: str, name: str, problems: list[str]) -> Any:
    try:
        _measure(text, name)
        loader = _Loader(text)
        data = loader.get_single_data()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        cause = ", ".join(part for part in (error.context, error.problem) if part)
        raise RefusedError(f"{name}{where}: {cause}. {_hint(cause, text)}".strip()) from None
    except (yaml.YAMLError, ValueError) as error:
        raise RefusedError(f"{name} is not valid YAML or JSON: {' '.join(str(error).split())}") from None
    problems += loader.repeated
    return data


def _hint(cause: str, text: str) -> str:
    if re.search(r"^[ \t]*+//", text, re.MULTILINE):
        return "Remove the // comments: JSON has none, and YAML's start with #."
    if re.search(r"^ *+\t", text, re.MULTILINE) and not text.lstrip().startswith("{"):
        return "Indent with spaces, not tabs."
    return "Put text that holds {, : or # in double quotes." if "block mapping" in cause or "allowed" in cause else ""


def _measure(text: str, name: str) -> None:
    """Refuses a bomb from the parser's events, before anything is built. An alias counts as all that it stands for."""
    nodes = 0
    sizes: dict[str | None, int] = {}
    unclosed: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if isinstance(event, yaml.AliasEvent):
            nodes += _MAX_NODES if any(event.anchor == anchor for anchor, _ in unclosed) else sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, nodes))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            sizes[anchor] = nodes - before + 1
        nodes += 1
        if len(unclosed) > _MAX_DEPTH:
            refuse(name, [f"it is nested more than {_MAX_DEPTH} levels deep"])
        if nodes > _MAX_NODES:
            refuse(name, [f"with its aliases written out, it holds more than {_MAX_NODES:,} values"])


class _Loader(yaml.SafeLoader):
    """Leaves each plain value as the text that was typed, for its field to interpret.

    YAML's own guesses misread users: the commit 0123456 is octal to it, the tag 1.10 is 1.1, and the stop word No is
    false. Only null and merge keys keep their meaning.
    """

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.repeated: list[str] = []

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        return tag if kind is not yaml.ScalarNode or tag.endswith((":null", ":merge")) else self.DEFAULT_SCALAR_TAG

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                line = key.start_mark.line + 1
                if key.value in lines:
                    self.repeated.append(
                        f"{key.value} is given twice, on lines {lines[key.value]} and {line}: keep one"
                    )
                lines[key.value] = line
        return node
