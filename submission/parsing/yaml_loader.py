"""A YAML loader that keeps scalars as text, accepts one-line Python dictionaries, and rejects alias bombs."""

import json
import re
from contextlib import suppress
from typing import Any, NoReturn

import yaml

from submission.errors import RefusedError, refuse_if_any
from submission.escaping import escaped
from submission.parsing.python_dicts import translate_dictionary
from submission.parsing.scalars import MAX_NUMBER_LENGTH, PYTHON_SCALAR_TAG, YAML_SCALAR_TAG, PythonScalar, YamlScalar

_NULLS = ("", "~", "null", "Null", "NULL")
MAX_DEPTH = 64
MAX_NODES = 20_000
_CHARACTERS_PER_NODE = 200  # a long text counts as several nodes
# The depth of a top-level field's key and value; the mapping that holds them has 1.
_TOP_LEVEL = 2
_JSON_STRING = re.compile(r'"(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+"')
LONE_SURROGATE = "text must be valid Unicode, but this holds half of a surrogate pair"
_TAG = "tag:yaml.org,2002:"


def parse_yaml(text: str, name: str, problems: list[str]) -> Any:
    try:
        return _Loader(text, problems).get_single_data()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        cause = escaped(", ".join(part[:200] for part in (error.context, error.problem) if part))
        raise RefusedError(f"{name}{where}: {cause}. {_hint(cause, text)}".strip()) from None


def validate_size(data: dict[str, Any], name: str) -> None:
    """Raises if the data is too large or too deep. JSON and aliases can both nest deeper than Python can print."""
    if len(data) > MAX_NODES:
        refuse_if_any(name, [f"it holds more than {MAX_NODES:,} fields"])
    level: list[Any] = [data]
    for _ in range(MAX_DEPTH):
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in inner if isinstance(item, dict | list | tuple)]):
            return
    refuse_if_any(name, [f"it is nested more than {MAX_DEPTH} levels deep"])


def _hint(cause: str, text: str) -> str:
    if re.search(r"^[ \t]*+//", text, re.MULTILINE):
        return "Remove the // comments: JSON has none, and YAML's start with #."
    if re.search(r"^ *+\t", text, re.MULTILINE) and not text.lstrip().startswith("{"):
        return "Indent with spaces, not tabs."
    if "alias" in cause:
        return "Put text that begins with * in double quotes."
    return "Put text that holds {, : or # in double quotes." if "block mapping" in cause or "allowed" in cause else ""


def _fail(problem: str, mark: Any) -> NoReturn:
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Scanner(yaml.SafeLoader):
    """Reads a JSON string as JSON does, and a one-line Python dictionary as Python does, wherever they stand."""

    buffer: str
    pointer: int
    index: int
    column: int
    # The index in the buffer at which the last translated Python dictionary ends.
    translated_end = 0

    def check_printable(self, data: str) -> None:
        """Rejects only NUL, the scanner's end marker. Quotes may hold other control characters, as in JSON."""
        if (index := data.find("\0")) >= 0:
            mark = yaml.Mark("", index, data.count("\n", 0, index), index - data.rfind("\n", 0, index) - 1, None, 0)
            _fail("found a NUL character, so this is not text", mark)

    def fetch_more_tokens(self) -> None:
        try:
            super().fetch_more_tokens()
        except (ValueError, OverflowError):
            _fail("found an escape or a number that is out of range", self.get_mark())

    def fetch_flow_mapping_start(self) -> None:
        if self.pointer >= self.translated_end:
            length, written = translate_dictionary(self.buffer, self.pointer)
            if length:
                self.buffer, self.pointer = written + self.buffer[self.pointer + length :], 0
                self.translated_end = len(written)
        super().fetch_flow_mapping_start()

    def get_mark(self) -> Any:
        """Returns a position without the buffer, since marks would keep every rewritten buffer alive."""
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
    false. Only null and merge keys keep their meaning, as does Python's None in a top-level field.
    """

    def __init__(self, text: str, problems: list[str]) -> None:
        super().__init__(text)
        self.problems = problems
        self.depth = self.node_count = 0
        self.nodes_by_anchor: dict[str | None, int] = {}

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is not yaml.ScalarNode:
            return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        if not implicit[0]:  # in quotes
            return _TAG + "str"
        if value == "None" and self.depth == _TOP_LEVEL:
            return PYTHON_SCALAR_TAG
        if YamlScalar.matches(value):
            return YAML_SCALAR_TAG
        return _TAG + ("null" if value in _NULLS else "merge" if value == "<<" else "str")

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Composes a node, unless the document is too deep or too large. An alias counts as all that it stands for."""
        event, before = self.peek_event(), self.node_count  # type: ignore[no-untyped-call]
        self.depth += 1
        if self.depth > MAX_DEPTH:
            _fail(f"it is nested more than {MAX_DEPTH} levels deep", event.start_mark)
        node = super().compose_node(parent, index)
        self.depth -= 1
        if isinstance(event, yaml.AliasEvent):
            # An anchor has no size while it is open, and an alias of it would be endless.
            self.node_count += self.nodes_by_anchor.get(event.anchor, MAX_NODES + 1)
        else:
            self.node_count += 1 + len(getattr(event, "value", "")) // _CHARACTERS_PER_NODE
            self.nodes_by_anchor[event.anchor] = self.node_count - before
        if self.node_count > MAX_NODES:
            _fail(f"with its aliases written out, it holds more than {MAX_NODES:,} values", event.start_mark)
        return node

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        node = super().compose_scalar_node(anchor)
        try:  # Joins the halves in which JSON writes an emoji.
            node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            _fail(LONE_SURROGATE, node.start_mark)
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
            if key.style and node.flow_style and node.start_mark.line == node.end_mark.line and _has_escape(value):
                self.problems.append(
                    f"{name:.100}, on line {line}, has a backslash in single quotes, in a dictionary that is half "
                    "Python and half YAML: put the text in double quotes"
                )
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        if node.tag == PYTHON_SCALAR_TAG:
            with suppress(ValueError):
                return PythonScalar.parse(self.construct_scalar(node))
        if node.tag == YAML_SCALAR_TAG and YamlScalar.matches(text := self.construct_scalar(node)):
            return YamlScalar(text)
        if node.tag == _TAG + "merge":  # a `<<` that is not a key
            return self.construct_yaml_str(node)
        if node.tag == _TAG + "set":  # a set's order, and so the endpoint's revision, would differ from run to run
            return list(self.construct_mapping(node))
        # PyYAML's constructors fail in ways of their own: KeyError for a bool, AttributeError for a timestamp.
        with suppress(ValueError, LookupError, AttributeError, TypeError, OverflowError):
            if node.tag not in (_TAG + "int", _TAG + "float") or len(self.construct_scalar(node)) <= MAX_NUMBER_LENGTH:
                return super().construct_object(node, deep)
        tag = node.tag.replace(_TAG, "!!")
        _fail(f"the value is not a valid {tag}: correct it, or remove the tag", node.start_mark)


def _has_escape(node: yaml.Node) -> bool:
    """Returns whether single quotes hold what Python reads as an escape and YAML as two characters."""
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    return any(getattr(item, "style", None) == "'" and re.search(r"\\[\\nrtxu]", item.value) for item in items)
