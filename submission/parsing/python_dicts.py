"""One-line Python dictionaries, as a record prints them, translated to YAML. Nothing is evaluated."""

import ast
import json
import re
import warnings
from contextlib import suppress

import yaml

from submission.parsing.bare_words import BARE_TAG, Bare

YAML_SINGLE_QUOTED = r"'(?:[^'\n]|'')*+'"
PYTHON_STRING = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""

_LONGEST = 65_536
# What every kind of field reads correctly from its text.
_PLAIN_WORD = re.compile(r"(?:0|-?[1-9][0-9]*)(?:\.[0-9]*[1-9])?|true|false|True|False")
_DOUBLED_QUOTE = re.compile(r"'(?:[^'\\]|\\.)++''")
_YAML_ONLY_ESCAPE = re.compile(r"\\[/e_LP ]")
# A regular expression's \1 and \b, and the escapes that Python does print.
_PATTERN_ESCAPE = re.compile(r"\\(?:[1-7](?![0-7])|b)")
_PRINTED_ESCAPE = re.compile(r"\\[\\'nrtxuU]")


def _balanced(depth: int) -> str:
    """A pattern for words, strings and punctuation, in brackets that nest up to `depth` deep."""
    nested = rf"|[\[({{]{_balanced(depth - 1)}[\])}}]" if depth else ""
    return rf"(?:[\w \t,:.+-]++|{PYTHON_STRING}{nested})*+"


# From a brace before a quoted key to the brace that closes it. Python's parser judges what lies between.
DICTIONARY = re.compile(rf"""\{{(?=[ \t]*+[bru]?['"]){_balanced(5)}\}}""")


def translate_dictionary(text: str, start: int = 0) -> tuple[int, str]:
    """The length of the dictionary at `start`, or 0 if there is none, and the same in YAML."""
    if match := DICTIONARY.match(text, start, start + _LONGEST):
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings(action="ignore"):
            tree = ast.parse(match[0], mode="eval").body
            if isinstance(tree, ast.Dict):
                return len(match[0]), _as_yaml(tree, match[0].encode())
    return 0, ""


def count_values(text: str) -> int:
    """At least how many values the dictionary that starts `text` holds, at far less cost than translating it."""
    match = DICTIONARY.match(text, 0, _LONGEST)
    return re.sub(PYTHON_STRING, "", match[0]).count(",") if match else 0


def _as_yaml(node: ast.expr | None, source: bytes) -> str:
    """Numbers and words keep the text that was typed, as in YAML."""
    if node is None:
        raise ValueError("** is no key")
    typed = source[node.col_offset : node.end_col_offset].decode()
    if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes):
        return json.dumps(_string(node.value, typed))
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return "{" + ", ".join(f"{_as_yaml(key, source)}: {_as_yaml(value, source)}" for key, value in pairs) + "}"
    if isinstance(node, ast.List | ast.Tuple | ast.Set):
        return "[" + ", ".join(_as_yaml(item, source) for item in node.elts) + "]"
    if typed == "null" or _PLAIN_WORD.fullmatch(typed):
        return typed
    word = typed.replace(" ", "") if isinstance(node, ast.UnaryOp) else typed
    return f'{BARE_TAG} "{Bare.parse(word).text}"'


def _string(value: str | bytes, typed: str) -> str:
    """Python never prints `'it''s'`, `'/\\1'` or `"<\\/s>"`, so whoever wrote them meant what they mean in YAML."""
    if "''" in typed and _DOUBLED_QUOTE.match(typed):
        if "\\" in typed or not re.fullmatch(YAML_SINGLE_QUOTED, typed):
            raise ValueError("half Python and half YAML")
        return typed[1:-1].replace("''", "'")
    if typed.startswith("'") and _PATTERN_ESCAPE.search(typed) and not _PRINTED_ESCAPE.search(typed):
        return typed[1:-1]
    if typed.startswith('"') and _YAML_ONLY_ESCAPE.search(typed):
        with suppress(yaml.YAMLError):
            return str(yaml.safe_load(typed))
    return value if isinstance(value, str) else value.decode()
