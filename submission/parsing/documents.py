"""Reads YAML, JSON or a pasted record, in any usual encoding, into plain data."""

import json
import re
from pathlib import Path
from typing import Any

from submission.errors import RefusedError
from submission.parsing.pasted_records import looks_like_record, record_as_yaml
from submission.parsing.yaml_loader import LONE_SURROGATE, parse_yaml, validate_size

_MAX_BYTES = 1 << 20
_KEY = re.compile(r'^[ \xa0]*+"?\w++"?:[ \xa0]*', re.MULTILINE)


def read_text(path: Path) -> str:
    """Returns the file's text, with `\\n` for every line end."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise RefusedError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > _MAX_BYTES:
        raise RefusedError(f"{path} is larger than 1 MiB, which no settings need. Is it the right file?")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise RefusedError(f"{path}, line {line}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None
    return re.sub(r"(?<!\r)\r++\n", "\n", text).replace("\r", "\n").lstrip("\ufeff").rstrip("\x1a")


def parse_document(text: str, name: str, problems: list[str]) -> dict[str, Any]:
    """Returns the mapping in `text`, ready for `resolve_scalars`. Duplicate keys are added to `problems`."""
    text = _strip_paste_artifacts(text)
    try:
        data = _parse_json(text, problems)
    except ValueError:
        data = _parse_yaml_or_record(text, name, problems)
    if data is None:
        return {}
    if not isinstance(data, dict):
        raise RefusedError(f"{name} must hold fields, one `key: value` a line, but it holds a {type(data).__name__}.")
    validate_size(data, name)
    return data


def _strip_paste_artifacts(text: str) -> str:
    """Undoes what copying from a web page adds: a code fence, and no-break spaces around keys."""
    if (body := text.strip()).startswith("```") and body.endswith("\n```"):
        text = "\n" + body.partition("\n")[2].removesuffix("```")
    return _KEY.sub(lambda match: match[0].replace("\xa0", " "), text)


def _parse_json(text: str, problems: list[str]) -> Any:
    """Parses JSON, which YAML's parser would reject for tabs and misread for escaped surrogate pairs."""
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
            problems.append(f"{LONE_SURROGATE}, {half[0]}")
    except RecursionError:
        raise ValueError from None
    problems += repeated
    return data


def _parse_yaml_or_record(text: str, name: str, problems: list[str]) -> Any:
    """Tries YAML first, so that the lenient record syntax can never change what a valid file means."""
    found: list[str] = []
    try:
        data = parse_yaml(text, name, found)
        if not found or not looks_like_record(text):
            problems += found
            return data
    except RefusedError:
        if not looks_like_record(text):
            raise
    return parse_yaml(record_as_yaml(text, name, problems), name, problems)
