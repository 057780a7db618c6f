"""Translates one-line Python dictionaries, as a pasted record has them, to YAML. Nothing is evaluated."""

import ast
import json
import re
import warnings
from contextlib import suppress

import yaml

from submission.parsing.scalars import PYTHON_SCALAR_TAG, PythonScalar

YAML_SINGLE_QUOTED = r"'(?:[^'\n]|'')*+'"
PYTHON_STRING = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""

_MAX_LENGTH = 65_536
# Scalars that every type of field reads correctly from their text.
_PLAIN_WORD = re.compile(r"(?:0|-?[1-9][0-9]*)(?:\.[0-9]*[1-9])?|true|false|True|False")
_DOUBLED_QUOTE = re.compile(r"'(?:[^'\\]|\\.)++''")
_YAML_ONLY_ESCAPE = re.compile(r"\\[/e_LP ]")
# Escapes that suggest a regular expression (\1 and \b), and those that Python's `repr` writes.
_PATTERN_ESCAPE = re.compile(r"\\(?:[1-7](?![0-7])|b)")
_PRINTED_ESCAPE = re.compile(r"\\[\\'nrtxuU]")


def _balanced_pattern(depth: int) -> str:
    """Returns a pattern for words, strings and punctuation, in brackets that nest up to `depth` deep."""
    nested = rf"|[\[({{]{_balanced_pattern(depth - 1)}[\])}}]" if depth else ""
    return rf"(?:[\w \t,:.+-]++|{PYTHON_STRING}{nested})*+"


# From a brace before a quoted key to the brace that closes it. Python's parser judges what lies between.
DICTIONARY = re.compile(rf"""\{{(?=[ \t]*+[bru]?['"]){_balanced_pattern(5)}\}}""")


def translate_dictionary(text: str, start: int = 0) -> tuple[int, str]:
    """Returns the length of the dictionary at `start`, or 0 if there is none, and its translation."""
    if match := DICTIONARY.match(text, start, start + _MAX_LENGTH):
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings(action="ignore"):
            tree = ast.parse(match[0], mode="eval").body
            if isinstance(tree, ast.Dict):
                return len(match[0]), _as_yaml(tree, match[0].encode())
    return 0, ""


def count_values(text: str) -> int:
    """Returns a cheap lower bound on the number of values in the dictionary that starts `text`."""
    match = DICTIONARY.match(text, 0, _MAX_LENGTH)
    return re.sub(PYTHON_STRING, "", match[0]).count(",") if match else 0


def _as_yaml(node: ast.expr | None, source: bytes) -> str:
    """Translates a node. Numbers and other unquoted scalars keep their original text."""
    if node is None:
        raise ValueError("** is no key")
    literal = source[node.col_offset : node.end_col_offset].decode()
    if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes):
        return json.dumps(_string_value(node.value, literal))
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return "{" + ", ".join(f"{_as_yaml(key, source)}: {_as_yaml(value, source)}" for key, value in pairs) + "}"
    if isinstance(node, ast.List | ast.Tuple | ast.Set):
        return "[" + ", ".join(_as_yaml(item, source) for item in node.elts) + "]"
    if literal == "null" or _PLAIN_WORD.fullmatch(literal):
        return literal
    word = literal.replace(" ", "") if isinstance(node, ast.UnaryOp) else literal
    return f'{PYTHON_SCALAR_TAG} "{PythonScalar.parse(word).text}"'


def _string_value(value: str | bytes, literal: str) -> str:
    """Reads `'it''s'`, `'/\\1'` and `"<\\/s>"` as YAML does, since Python never prints them."""
    if "''" in literal and _DOUBLED_QUOTE.match(literal):
        if "\\" in literal or not re.fullmatch(YAML_SINGLE_QUOTED, literal):
            raise ValueError("half Python and half YAML")
        return literal[1:-1].replace("''", "'")
    if literal.startswith("'") and _PATTERN_ESCAPE.search(literal) and not _PRINTED_ESCAPE.search(literal):
        return literal[1:-1]
    if literal.startswith('"') and _YAML_ONLY_ESCAPE.search(literal):
        with suppress(yaml.YAMLError):
            return str(yaml.safe_load(literal))
    return value if isinstance(value, str) else value.decode()
