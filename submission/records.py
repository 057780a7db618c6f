"""A submission's record, as pasted from its page: a title, `key: value` lines with Python dictionaries, then a log.

Records have no reader of their own, or a value could mean one thing in a record and another in YAML. Their fields are
cut out and read as YAML, and the YAML reader knows one-line Python dictionaries.
"""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

import yaml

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
    from submission.documents import parse_document  # which imports this module

    return parse_document(record_as_yaml(text, problems), "The record", problems)


def record_as_json(text: str) -> str | None:
    """A shortcut for a record just as its page prints it, since JSON is read several times as fast as YAML."""
    if not (match := _AS_PRINTED.match(text)) or _SETTING.match(text[: match.start("fields")].strip()):
        return None
    fields = {}
    for line in match["fields"].split("\n")[:-1]:
        key, _, value = line.partition(": ")
        length, written = python_dictionary(value) if value[0] == "{" else (len(value), f'"{value}"')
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
    length = python_dictionary(value)[0]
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


def python_dictionary(text: str, start: int = 0) -> tuple[int, str]:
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
