"""Converts a record that was pasted from a submission's web page to YAML.

A record is a title, `key: value` lines with Python dictionaries, then a log. Its fields are read as YAML, so that a
value means the same in both.
"""

import ast
import json
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass

import yaml

from submission.errors import refuse_if_any
from submission.parsing.python_dicts import (
    DICTIONARY,
    PYTHON_STRING,
    YAML_SINGLE_QUOTED,
    count_values,
    translate_dictionary,
)
from submission.parsing.yaml_loader import MAX_NODES

_LOG_START = "Resubmit model"  # the page's line between the fields and the log
_MAX_FIELDS = 5000
_SECTION_ENDINGS = ("formatter", "params", "<<")
_YAML_START = ("...", "%", "{", "[", "}", "]", "- ", '"', "'", "<<")

# `key: value` or `key:`, with or without quotes around the key.
_FIELD = re.compile(r"""(["']?)(?P<key>[a-z][a-z0-9_]*+|<<)\1 *+:(?:[ \t\xa0]++(?P<value>.*))?""")
# A setting, however it is mistyped. `identity` matches those that the page's log may repeat.
_SETTING = re.compile(
    r"""
    ["']? (?: [\w-]{0,40} (?:formatter|[_-]params|[_-]repo|[_-]revision|subfolder|profile)
            | (?P<identity>submission_id|model_name|developer_uid) ) ["']?
    (?: \s*+[:=] | \s++\S++$ )                               # then a colon, an equals sign or one last word
    | (?:formatter|reward_formatter|generation_params)$      # or a section's name alone
    """,
    re.IGNORECASE | re.VERBOSE,
)
# Values that are YAML syntax, and so must not be put in quotes.
_YAML_VALUE = re.compile(
    r"""
    | None|null|Null|NULL|~  # nothing
    | &[\w-]+(?:[ ].*)?      # an anchor
    | ![!<\ ].*              # a tag
    | [|>][-+\d]{0,2}        # the head of a block of text
    """,
    re.VERBOSE,
)
# Values that continue on the next line.
_OPENS_BLOCK = re.compile(
    r"""
    (?:[&!]\S++\s*+)*+           # anchors and tags, then nothing or
    (?: [|>][-+\d]{0,2}          # the head of a block of text
      | [\[{].*(?<![]}])         # an open bracket
      | '.*(?<!') | ".*(?<!")    # an open quote
    )?
    """,
    re.VERBOSE,
)
_QUOTED_VALUE = re.compile(rf"(?P<quoted>{YAML_SINGLE_QUOTED}|{PYTHON_STRING})\s*+(?:#.*)?")
_PRINTED_BY_PYTHON = re.compile(r"\{\s*'")


@dataclass(frozen=True)
class _FieldStart:
    index: int  # of its line
    margin: int  # its indentation
    value: str
    opens_block: bool

    def contains(self, line: str) -> bool:
        """Returns whether the line is inside this field's block, where even a # may be text."""
        return self.opens_block and _indent(line) > self.margin

    def continues_on(self, line: str) -> bool:
        body = line.strip()
        if self.opens_block:
            return self.contains(line) or body.startswith(("- ", "}", "]"))
        can_wrap = not self.value.startswith(("{", "[", "'", '"'))
        return can_wrap and _indent(line) > self.margin and body != _LOG_START and not _FIELD.fullmatch(body)


def looks_like_record(text: str) -> bool:
    """Returns whether text that is not valid YAML may be a record, with a title, a log or unquoted values."""
    lines = [line for line in text.split("\n") if line.strip() and not line.lstrip().startswith(("#", "---"))]
    margin = min(map(_indent, lines), default=0)
    outer = [line.strip() for line in lines if _indent(line) == margin]
    fields = [match for line in outer if (match := _FIELD.fullmatch(line))]
    if not any(match["key"] == "model_repo" for match in fields) or outer[0].startswith(("{", "[")):
        return False
    prose = any(":" not in line and not line.startswith(_YAML_START) for line in outer)
    return prose or any(_PRINTED_BY_PYTHON.match(match["value"] or "") for match in fields)


def record_as_yaml(text: str, name: str, problems: list[str]) -> str:
    """Returns the record's fields as YAML, each on its original line, so that errors name the right one.

    A line is blank or a comment, more of the last field, a new field, or prose. Prose is the title until a field has
    come, and after that starts the log.
    """
    lines = text.split("\n")
    kept = [""] * len(lines)
    anchors = set(re.findall(r"&([\w-]+)", text))
    keys: set[str] = set()
    last: _FieldStart | None = None
    fields, values, has_blocks = 0, 0, False
    for index, line in enumerate(lines):
        body = line.strip()
        if not body:
            kept[index] = line[last.margin :] if last and last.contains(line) else ""
        elif body.startswith(("#", "---")) and not (last and last.contains(line)):
            continue
        elif last and last.continues_on(line):
            # A value of several lines is YAML as it stands, so its first line loses any quotes that were added.
            kept[last.index] = lines[last.index][last.margin :]
            kept[index] = line[min(last.margin, _indent(line)) :]
            has_blocks |= last.opens_block
        elif field := _FIELD.fullmatch(body):
            key, value = field["key"], field["value"] or ""
            fields += 1
            values += count_values(value) if key.endswith(_SECTION_ENDINGS) else 0
            if fields > _MAX_FIELDS or values > MAX_NODES:
                refuse_if_any(name, [f"it holds more than {_MAX_FIELDS:,} fields or {MAX_NODES:,} values"])
            keys.add(key)
            last = _FieldStart(index, _indent(line), value, _opens_block(value))
            kept[index] = _field_as_yaml(key, value, index + 1, anchors, problems)
        elif _is_setting(body, keys):
            problems.append(f"line {index + 1} looks like a setting: write it as `key: value`, in lower case")
        elif last:
            # A pasted record has no YAML blocks, so in a file that has some, prose is more likely a typo than a log.
            if body != _LOG_START and (has_blocks or any(_is_setting(rest.strip(), keys) for rest in lines[index:])):
                problems.append(f"line {index + 1} is not a `key: value` line, but is among fields: join or remove it")
            break
    return "\n".join(kept)


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _without_comment(value: str) -> str:
    return re.split(r"(?:^|[ \t])#", value, maxsplit=1)[0].rstrip()


def _is_setting(line: str, keys: set[str]) -> bool:
    """Returns whether skipping the line as title or log would drop a setting. `keys` are those already read."""
    match = _SETTING.match(line)
    return match is not None and match["identity"] not in keys


def _opens_block(value: str) -> bool:
    return bool(_OPENS_BLOCK.fullmatch(_without_comment(value))) and not DICTIONARY.match(value)


def _field_as_yaml(key: str, value: str, number: int, anchors: set[str], problems: list[str]) -> str:
    if not key.endswith(_SECTION_ENDINGS):
        return f"{key}: {_quote_if_needed(value, anchors)}"
    length = translate_dictionary(value)[0]
    if length and not _without_comment(value[length:].lstrip()):
        return f"{key}: {value[:length]}"
    if not _PRINTED_BY_PYTHON.match(value):
        return f"{key}: {value}"
    problems.append(
        f"{key}, on line {number}, is not a whole Python dictionary: "
        "was it cut or wrapped in pasting, or does a key or a text lack its quotes?"
    )
    return f"{key}: "


def _quote_if_needed(value: str, anchors: set[str]) -> str:
    """Quotes a value that YAML would reject, such as `[RP] v2: final`, since the web page prints no quotes."""
    if match := _QUOTED_VALUE.fullmatch(value):
        if _is_yaml_string(match["quoted"]):
            return match["quoted"]
        with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            return json.dumps(ast.literal_eval(match["quoted"]))
    bare = _without_comment(value)
    if _YAML_VALUE.fullmatch(bare) or (bare[0] == "*" and bare[1:] in anchors):
        return value
    return json.dumps(bare)


def _is_yaml_string(quoted: str) -> bool:
    if quoted[0] == "'":
        return re.fullmatch(YAML_SINGLE_QUOTED, quoted) is not None
    try:
        if "\\" in quoted:
            yaml.safe_load(quoted)
    except (yaml.YAMLError, ValueError, OverflowError):
        return False
    return True
