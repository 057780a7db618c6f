"""A submission's record, as pasted from its page: a title, `key: value` lines with Python dictionaries, then a log."""

import ast
import re
import warnings
from typing import Any

_FIELD = re.compile(r"([a-z][a-z0-9_]*):(?:[ \t\xa0]+(.*))?")
_PYTHON_DICTIONARY = re.compile(r"^[ \t]*[a-z_]+:[ \t\xa0]+(\{\s*'.*)$", re.MULTILINE)
_YAML_START = ("#", "---", "...", "%", "{", "[", "- ", '"', "'", "<<")
_LOG_START = "Resubmit model"


def looks_like_record(text: str) -> bool:
    """The difference matters: `'\\n'` is a newline in a record's dictionaries, and two characters in YAML."""
    lines = [line for line in text.splitlines() if line.strip()]
    margin = min((len(line) - len(line.lstrip()) for line in lines), default=0)
    outer = [line.strip() for line in lines if not line[margin].isspace()]
    fields = [match for line in outer if (match := _FIELD.fullmatch(line))]
    if not any(match[1] == "model_repo" for match in fields) or outer[0].startswith(("{", "[")):
        return False
    if _LOG_START in outer:
        return True
    if any(not match[2] and match[1].endswith(("formatter", "params")) for match in fields):
        return False  # a block follows, which only YAML has
    prose = any(":" not in line and not line.startswith((*_YAML_START, "}", "]")) for line in outer)
    return prose or any(_literal(value) is not None for value in _PYTHON_DICTIONARY.findall(text))


def parse_record(text: str, problems: list[str]) -> dict[str, Any]:
    lines = [line.strip() for line in text.split("\n")]
    matches = [_FIELD.fullmatch(line) for line in lines]
    data: dict[str, Any] = {}
    for number, (line, match) in enumerate(zip(lines, matches, strict=True), 1):
        if match:
            if match[1] in data:
                problems.append(f"{match[1]} is given twice, again on line {number}: keep one")
            data[match[1]] = _value(match[1], match[2] or "", number, problems)
        elif data and line and not line.startswith(("#", "---")):
            if line != _LOG_START and _fields_follow(matches[number:]):
                problems.append(f"line {number} is not a `key: value` line, but fields follow it: join or remove it")
            break
    return data


def _fields_follow(matches: list[re.Match[str] | None]) -> bool:
    """Whether stopping here, as at a log, would silently drop settings."""
    return any(
        match and match[1].endswith(("formatter", "_params", "_repo", "_revision", "profile")) for match in matches
    )


def _value(key: str, text: str, number: int, problems: list[str]) -> Any:
    if not text.startswith(("{", "[", "'", '"')):
        text = re.sub(r"\s+#.*", "", text)
        return None if text in ("", "None", "null") else text
    node = _literal(text)
    if node is None:
        if not key.endswith(("formatter", "params")):
            return text
        problems.append(f"{key}, on line {number}, is not a whole Python dictionary: was it cut or wrapped in pasting?")
        return None
    for mapping in ast.walk(node):
        if isinstance(mapping, ast.Dict):
            keys = [ast.literal_eval(item) for item in mapping.keys if item]
            problems += [
                f"{key}.{name} is given twice: keep one" for name in sorted({str(k) for k in keys if keys.count(k) > 1})
            ]
    return ast.literal_eval(node)


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        words = {"true": True, "false": False, "null": None}
        return ast.Constant(words[node.id]) if node.id in words else node


def _literal(text: str) -> ast.expr | None:
    """The text's syntax tree, if it is a plain Python value. Nothing is evaluated."""
    if len(text) > 65_536:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            node: ast.expr = _JsonWords().visit(ast.parse(text.strip(), mode="eval").body)
        ast.literal_eval(node)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None
    return node
