"""One reader for YAML and for records, so that a value means the same in both.

A record is pasted from a submission's page: a title, `key: value` lines with Python dictionaries, then a log. Its
fields are cut out and read as YAML, and the YAML reader knows one-line Python dictionaries.
"""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any, NoReturn

import yaml

from submission.errors import RefusedError
from submission.text import visible

_FIELD = re.compile(r"""(["']?)(?P<key>[a-z][a-z0-9_]*+|<<)\1 *+:(?:[ \t\xa0]++(?P<value>.*))?""")
# A setting, however it is mistyped.
_SETTING = re.compile(
    r"""["']?(?:[\w-]{0,40}(?:formatter|[_-]params|[_-]repo|[_-]revision|profile)"""
    r"""|(?P<label>submission_id|model_name|developer_uid))["']?(?:\s*+[:=]|\s++\S++$)"""
    r"|(?:formatter|reward_formatter|generation_params)$",
    re.IGNORECASE,
)
_YAML_START = ("...", "%", "{", "[", "}", "]", "- ", '"', "'", "<<")
# Values that are more than text: an empty one, an anchor, a tag, or the head of a block of text.
_YAML_VALUE = re.compile(r"|None|null|Null|NULL|~|&[\w-]+(?: .*)?|![!< ].*|[|>][-+\d]{0,2}")
_OPENS_BLOCK = re.compile(r"(?:[&!]\S++\s*+)*+(?:[|>][-+\d]{0,2}|[\[{].*(?<![]}])|'.*(?<!')|\".*(?<!\"))?")
_LOG_START = "Resubmit model"
_MOST_FIELDS = 5000
_AS_PRINTED = re.compile(
    rf"(?:[a-z0-9][a-z0-9_-]*+\n\n)?"
    rf"(?P<fields>(?:[a-z][a-z0-9_]*+: (?:\w[\w/.:+-]*+(?<!:)|\{{'.*+)\n)++)(?:{_LOG_START}\n|\Z)"
)

_SINGLE_QUOTED = r"'(?:[^'\n]|'')*+'"
_STRING = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
_LONGEST_DICTIONARY = 65_536
_WORD = re.compile(r"-?[0-9]+(?:\.[0-9]+)?|true|false|null|True|False|None")

MAX_DEPTH = 64
MAX_NODES = 20_000
_CHARACTERS_PER_NODE = 200
_LONGEST_NUMBER = 400
_JSON_STRING = re.compile(r'"(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+"')
HALF_A_CHARACTER = "text must be valid Unicode, but this holds half of a surrogate pair"
_TAG = "tag:yaml.org,2002:"


def _balanced(depth: int) -> str:
    nested = rf"|[\[({{]{_balanced(depth - 1)}[\])}}]" if depth else ""
    return rf"(?:[\w \t,:.+-]++|{_STRING}{nested})*+"


_DICTIONARY = re.compile(rf"""\{{(?=[ \t]*+[bru]?['"]){_balanced(5)}\}}""")


def looks_like_record(text: str) -> bool:
    """Whether text that is not YAML as it stands may have a title and a log, and values without their quotes."""
    lines = [line for line in text.split("\n") if line.strip() and not line.lstrip().startswith(("#", "---"))]
    margin = min(map(_indent, lines), default=0)
    outer = [line.strip() for line in lines if _indent(line) == margin]
    fields = [match for line in outer if (match := _FIELD.fullmatch(line))]
    if not any(match["key"] == "model_repo" for match in fields) or outer[0].startswith(("{", "[")):
        return False
    prose = any(":" not in line and not line.startswith(_YAML_START) for line in outer)
    return prose or any(re.match(r"\{\s*'", match["value"] or "") for match in fields)


def parse_record(text: str, problems: list[str]) -> dict[str, Any]:
    return parse_yaml(record_as_yaml(text, problems), "The record", problems) or {}


def record_as_json(text: str) -> str | None:
    """A shortcut for a record just as its page prints it, since JSON is read several times as fast as YAML."""
    if not (match := _AS_PRINTED.match(text)) or _SETTING.match(text[: match.start("fields")].strip()):
        return None
    fields = {}
    for line in match["fields"].split("\n")[:-1]:
        key, _, value = line.partition(": ")
        length, written = _python_dictionary(value) if value[0] == "{" else (len(value), f'"{value}"')
        if key in fields or length < len(value) or _YAML_VALUE.fullmatch(value):
            return None
        fields[key] = f'"{key}": {written}'
    return "{" + ", ".join(fields.values()) + "}" if "model_repo" in fields else None


def record_as_yaml(text: str, problems: list[str]) -> str:
    """The record's fields, each on the line where it was."""
    lines = text.split("\n")
    kept = [""] * len(lines)
    keys: set[str] = set()
    anchors = set(re.findall(r"&([\w-]+)", text))
    count, start, margin, value, in_block, has_blocks = 0, 0, 0, "", False, False
    for index, line in enumerate(lines):
        body = line.strip()
        field, deeper = _FIELD.fullmatch(body), bool(keys) and _indent(line) > margin
        wraps = deeper and not field and body != _LOG_START and not value.startswith(("{", "[", "'", '"'))
        if not body or (body.startswith(("#", "---")) and not (in_block and deeper)):
            kept[index] = line[margin:] if in_block and deeper else ""
        elif wraps or (in_block and (deeper or body.startswith(("- ", "}", "]")))):
            kept[start], kept[index] = lines[start][margin:], line[min(margin, _indent(line)) :]
            has_blocks |= in_block
        elif field:
            if (count := count + 1) > _MOST_FIELDS:
                problems.append(f"it holds more than {_MOST_FIELDS:,} fields")
                break
            start, margin, value = index, _indent(line), field["value"] or ""
            in_block = bool(_OPENS_BLOCK.fullmatch(_without_comment(value))) and not _DICTIONARY.match(value)
            keys.add(key := field["key"])
            written = _section(value) if key.endswith(("formatter", "params", "<<")) else _text(value, anchors)
            if written is None:
                problems.append(
                    f"{key}, on line {index + 1}, is not a whole Python dictionary: "
                    "was it cut or wrapped in pasting, or does a key or a text lack its quotes?"
                )
            kept[index] = f"{key}: {written or ''}"
        elif _is_setting(body, keys):
            problems.append(f"line {index + 1} looks like a setting: write it as `key: value`, in lower case")
        elif keys:
            if body != _LOG_START and (has_blocks or any(_is_setting(rest.strip(), keys) for rest in lines[index:])):
                problems.append(f"line {index + 1} is not a `key: value` line, but is among fields: join or remove it")
            break
    return "\n".join(kept)


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _without_comment(value: str) -> str:
    return re.split(r"(?:^|[ \t])#", value, maxsplit=1)[0].rstrip()


def _is_setting(line: str, keys: set[str]) -> bool:
    """Whether taking the line for a title or a log would silently drop a setting. A log may repeat the labels."""
    match = _SETTING.match(line)
    return match is not None and match["label"] not in keys


def _section(value: str) -> str | None:
    length = _python_dictionary(value)[0]
    if length and not _without_comment(value[length:].lstrip()):
        return value[:length]
    return None if re.match(r"\{\s*'", value) else value


def _text(value: str, anchors: set[str]) -> str:
    """A page prints values bare, so one that YAML would refuse, such as `[RP] v2: final`, is put in quotes."""
    if quoted := re.fullmatch(rf"({_SINGLE_QUOTED}|{_STRING})\s*+(?:#.*)?", value):
        with suppress(yaml.YAMLError, ValueError, OverflowError):
            if quoted[1][0] == '"' and "\\" in quoted[1]:
                yaml.safe_load(quoted[1])
            if quoted[1][0] == '"' or re.fullmatch(_SINGLE_QUOTED, quoted[1]):
                return quoted[1]
        with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            return json.dumps(ast.literal_eval(quoted[1]))
    bare = _without_comment(value)
    if _YAML_VALUE.fullmatch(bare) or (bare[0] == "*" and bare[1:] in anchors):
        return value
    return json.dumps(bare)


def _python_dictionary(text: str, start: int = 0) -> tuple[int, str]:
    """The length of the one-line Python dictionary at `start`, or 0, and the same in YAML. Nothing is evaluated."""
    if match := _DICTIONARY.match(text, start, start + _LONGEST_DICTIONARY):
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings(action="ignore"):
            tree = ast.parse(match[0], mode="eval").body
            if isinstance(tree, ast.Dict):
                return len(match[0]), _as_yaml(tree, match[0].encode())
    return 0, ""


def _as_yaml(node: ast.expr | None, source: bytes) -> str:
    """Numbers and words become the text that was typed, as in YAML. But for a number such as 1e3, this is JSON too."""
    if node is None:
        raise ValueError("** is no key")
    typed = source[node.col_offset : node.end_col_offset].decode()
    if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes):
        return json.dumps(_string(node.value, typed))
    if _WORD.fullmatch(typed):
        return "null" if typed in ("None", "null") else f'"{typed}"'
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return "{" + ", ".join(f"{_as_yaml(key, source)}: {_as_yaml(value, source)}" for key, value in pairs) + "}"
    if isinstance(node, ast.List | ast.Tuple | ast.Set):
        return "[" + ", ".join(_as_yaml(item, source) for item in node.elts) + "]"
    if isinstance(node, ast.Constant | ast.UnaryOp) and type(number := ast.literal_eval(node)) in (int, float):
        return f"!!{type(number).__name__} {number}"
    raise ValueError("not a plain value")


def _string(value: str | bytes, typed: str) -> str:
    """Python never prints `'it''s'` or `"<\\/s>"`, so whoever wrote them meant what they mean in YAML."""
    if "''" in typed and re.match(r"'(?:[^'\\]|\\.)++''", typed):
        if "\\" in typed or not re.fullmatch(_SINGLE_QUOTED, typed):
            raise ValueError("half Python and half YAML")
        return typed[1:-1].replace("''", "'")
    if typed.startswith('"') and re.search(r"\\[/e_LP ]", typed):
        with suppress(yaml.YAMLError):
            return str(yaml.safe_load(typed))
    return value if isinstance(value, str) else value.decode()


def parse_yaml(text: str, name: str, problems: list[str]) -> Any:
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
            length, written = _python_dictionary(self.buffer, self.pointer)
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
        if self.depth > MAX_DEPTH:
            _fail(f"it is nested more than {MAX_DEPTH} levels deep", event.start_mark)
        node = super().compose_node(parent, index)
        self.depth -= 1
        if isinstance(event, yaml.AliasEvent):
            # An anchor has no size while it is open, and an alias of it would be endless.
            self.size += self.sizes.get(event.anchor, MAX_NODES + 1)
        else:
            self.size += 1 + len(getattr(event, "value", "")) // _CHARACTERS_PER_NODE
            self.sizes[event.anchor] = self.size - before
        if self.size > MAX_NODES:
            _fail(f"with its aliases written out, it holds more than {MAX_NODES:,} values", event.start_mark)
        return node

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        node = super().compose_scalar_node(anchor)
        try:  # Joins the halves in which JSON writes an emoji.
            node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            _fail(HALF_A_CHARACTER, node.start_mark)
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
