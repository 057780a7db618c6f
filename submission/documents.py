"""Files as people save them, read into plain data: YAML, JSON or a pasted record, in any usual encoding."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import yaml

from submission.errors import RefusedError, refuse
from submission.records import looks_like_record, python_dictionary, record_as_json, record_as_yaml
from submission.text import visible

MAX_BYTES = 1 << 20
_MAX_DEPTH = 64
_MAX_NODES = 20_000
_CHARACTERS_PER_NODE = 200
_LONGEST_NUMBER = 400
_KEY = re.compile(r'^[ \xa0]*+"?\w++"?:[ \xa0]*', re.MULTILINE)
_JSON_STRING = re.compile(r'"(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+"')
_HALF_A_CHARACTER = "text must be valid Unicode, but this holds half of a surrogate pair"
_TAG = "tag:yaml.org,2002:"


def read_text(path: Path) -> str:
    """The file's text, with `\\n` for every line end."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RefusedError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise RefusedError(f"{path} is larger than 1 MiB, which no settings need. Is it the right file?")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise RefusedError(f"{path}, line {line}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None
    return re.sub(r"(?<!\r)\r++\n", "\n", text).replace("\r", "\n").lstrip("\ufeff").rstrip("\x1a")


def parse_document(text: str, name: str, problems: list[str]) -> dict[str, Any]:
    """The mapping in `text`. Duplicate keys are added to `problems`; what cannot be read at all is refused."""
    text = _without_paste_marks(text)
    try:
        data = _parse_json(record_as_json(text) or text, problems)
    except ValueError:
        data = _parse_fields(text, name, problems)
    if data is None:
        return {}
    if not isinstance(data, dict):
        raise RefusedError(f"{name} must hold fields, one `key: value` a line, but it holds a {type(data).__name__}.")
    _check_size(data, name)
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
                repeated.append(f"{key:.100} is given twice: keep one")
            result[key] = value
        return result

    try:
        data = json.loads(text, object_pairs_hook=mapping)
        if "\\u" in text and (half := re.search("[\ud800-\udfff]", json.dumps(data, ensure_ascii=False))):
            problems.append(f"{_HALF_A_CHARACTER}, {half[0]}")
    except RecursionError:
        raise ValueError from None
    problems += repeated
    return data


def _parse_fields(text: str, name: str, problems: list[str]) -> Any:
    """YAML comes first, so that a record's leniency can never change what a valid file means."""
    found: list[str] = []
    try:
        data = _parse_yaml(text, name, found)
        if not found or not looks_like_record(text):
            problems += found
            return data
    except RefusedError:
        if not looks_like_record(text):
            raise
    return _parse_yaml(record_as_yaml(text, problems), name, problems)


def _parse_yaml(text: str, name: str, problems: list[str]) -> Any:
    try:
        return _Loader(text, problems).get_single_data()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        cause = visible(", ".join(part[:200] for part in (error.context, error.problem) if part))
        raise RefusedError(f"{name}{where}: {cause}. {_hint(cause, text)}".strip()) from None


def _hint(cause: str, text: str) -> str:
    if re.search(r"^[ \t]*+//", text, re.MULTILINE):
        return "Remove the // comments: JSON has none, and YAML's start with #."
    if re.search(r"^ *+\t", text, re.MULTILINE) and not text.lstrip().startswith("{"):
        return "Indent with spaces, not tabs."
    return "Put text that holds {, : or # in double quotes." if "block mapping" in cause or "allowed" in cause else ""


def _check_size(data: dict[str, Any], name: str) -> None:
    """JSON and aliases can both nest deeper than Python can print."""
    if len(data) > _MAX_NODES:
        refuse(name, [f"it holds more than {_MAX_NODES:,} fields"])
    level: list[Any] = [data]
    for _ in range(_MAX_DEPTH):
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in inner if isinstance(item, dict | list | tuple)]):
            return
    refuse(name, [f"it is nested more than {_MAX_DEPTH} levels deep"])


def _fail(problem: str, mark: Any) -> NoReturn:
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Scanner(yaml.SafeLoader):
    """Reads a JSON string as JSON does, and a one-line Python dictionary as Python does, wherever they stand."""

    buffer: str
    pointer: int
    index: int
    column: int
    # Where in the buffer the last Python dictionary, now YAML, ends.
    translated = 0

    def check_printable(self, data: str) -> None:
        """Quotes may hold control characters, as in JSON and Python. NUL is the scanner's own mark for the end."""
        if (index := data.find("\0")) >= 0:
            mark = yaml.Mark("", index, data.count("\n", 0, index), index - data.rfind("\n", 0, index) - 1, None, 0)
            _fail("found a NUL character, so this is not text", mark)

    def fetch_more_tokens(self) -> None:
        try:
            super().fetch_more_tokens()
        except (ValueError, OverflowError):
            _fail("found an escape or a number that is out of range", self.get_mark())

    def fetch_flow_mapping_start(self) -> None:
        if self.pointer >= self.translated:
            length, written = python_dictionary(self.buffer, self.pointer)
            if length:
                self.buffer, self.pointer = written + self.buffer[self.pointer + length :], 0
                self.translated = len(written)
        super().fetch_flow_mapping_start()

    def get_mark(self) -> Any:
        """Without the buffer, of which marks would keep every version alive."""
        return yaml.Mark("", self.index, self.line, self.column, None, 0)

    def scan_flow_scalar(self, style: str) -> Any:
        if not (match := _JSON_STRING.match(self.buffer, self.pointer)):
            return super().scan_flow_scalar(style)
        start = self.get_mark()
        length = len(match[0])
        self.pointer, self.index, self.column = self.pointer + length, self.index + length, self.column + length
        return yaml.ScalarToken(json.loads(match[0]), False, start, self.get_mark(), style)

    def scan_plain(self) -> Any:
        token = super().scan_plain()
        if match := self.NON_PRINTABLE.search(token.value):
            _fail(f"found the control character {match[0]}", token.start_mark)
        return token


class _Loader(_Scanner):
    """Leaves each plain value as the text that was typed, for its field to interpret.

    YAML's own guesses misread users: the commit 0123456 is octal to it, the tag 1.10 is 1.1, and the stop word No is
    false. Only null and merge keys keep their meaning, and a record's None.
    """

    def __init__(self, text: str, problems: list[str]) -> None:
        super().__init__(text)
        self.problems = problems
        self.depth = self.size = 0
        self.sizes: dict[str | None, int] = {}

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is not yaml.ScalarNode:
            return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        empty = value in ("", "~", "null", "Null", "NULL") or (value == "None" and self.depth == 2)
        return _TAG + ("str" if not implicit[0] else "null" if empty else "merge" if value == "<<" else "str")

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Refuses a bomb before anything is built. An alias counts as all that it stands for."""
        event, before = self.peek_event(), self.size  # type: ignore[no-untyped-call]
        self.depth += 1
        if self.depth > _MAX_DEPTH:
            _fail(f"it is nested more than {_MAX_DEPTH} levels deep", event.start_mark)
        node = super().compose_node(parent, index)
        self.depth -= 1
        if isinstance(event, yaml.AliasEvent):
            # An anchor has no size while it is open, and an alias of it would be endless.
            self.size += self.sizes.get(event.anchor, _MAX_NODES + 1)
        else:
            self.size += 1 + len(getattr(event, "value", "")) // _CHARACTERS_PER_NODE
            self.sizes[event.anchor] = self.size - before
        if self.size > _MAX_NODES:
            _fail(f"with its aliases written out, it holds more than {_MAX_NODES:,} values", event.start_mark)
        return node

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        node = super().compose_scalar_node(anchor)
        try:  # Joins the halves in which JSON writes an emoji.
            node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            _fail(_HALF_A_CHARACTER, node.start_mark)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            name, line = key.value, key.start_mark.line + 1
            if name in lines:
                where = f"line {line}" if line == lines[name] else f"lines {lines[name]} and {line}"
                self.problems.append(f"{name:.100} is given twice, on {where}: keep one")
            lines[name] = line
            if (name, value.value, value.tag) == ("profile", "None", _TAG + "null"):
                self.problems.append(f"profile, on line {line}, is None: write none for no quantization, or remove it")
            if key.style and node.flow_style and node.start_mark.line == node.end_mark.line and _has_escape(value):
                self.problems.append(
                    f"{name:.100}, on line {line}, has a backslash in single quotes, in a dictionary that is half "
                    "Python and half YAML: put the text in double quotes"
                )
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        if node.tag == _TAG + "merge":  # where it is no key
            return self.construct_yaml_str(node)
        if node.tag == _TAG + "set":  # whose order, and with it the endpoint's revision, would differ from run to run
            return list(self.construct_mapping(node))
        # PyYAML's constructors fail in ways of their own: KeyError for a bool, AttributeError for a timestamp.
        with suppress(ValueError, LookupError, AttributeError, TypeError, OverflowError):
            if node.tag not in (_TAG + "int", _TAG + "float") or len(self.construct_scalar(node)) <= _LONGEST_NUMBER:
                return super().construct_object(node, deep)
        _fail(
            f"the value is not a valid {node.tag.replace(_TAG, '!!')}: correct it, or remove the tag", node.start_mark
        )


def _has_escape(node: yaml.Node) -> bool:
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    return any(getattr(item, "style", None) == "'" and re.search(r"\\[\\nrtxu]", item.value) for item in items)
