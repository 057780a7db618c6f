"""A checkpoint's small files."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import Any

from quantize.tensors import MalformedError, shown
from storage.source import Source, read_whole
from submission.errors import RefusedError, refuse

# In a config.json, these would make transformers look for other files, or pick code that a server may lack.
DROPPED = ("transformers_weights", "configuration_files", "_attn_implementation", "attn_implementation")

# A settings file can list versions of these files, of which transformers takes the newest that it is not too old for.
_VERSION_LISTS = {
    "config.json": ("config.json", "configuration_files"),
    "tokenizer.json": ("tokenizer_config.json", "fast_tokenizer_files"),
}
_VERSIONED = re.compile(r"(config|tokenizer)\.([0-9]{1,9}(?:\.[0-9]{1,9}){0,3})\.json")

_DEEPEST = 32
# Real ones have a few kB, or some 100 kB where they list modules. Parsing takes many times a file's size.
_LIMITS = dict.fromkeys(
    ("config.json", "generation_config.json", "adapter_config.json", "special_tokens_map.json"), 2**20
)


def check_not_a_pointer(start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise MalformedError("is a Git LFS pointer, not the file itself (`git lfs pull` fetches it)")


def read_files(source: Source, names: tuple[str, ...]) -> dict[str, bytes]:
    """Read those of `names` that the source has, each in the version that transformers would read."""
    present = {name: stored for name in names if (stored := _stored_name(source, name)) in source.files}

    def read(name: str) -> bytes:
        return read_whole(source, present[name], _LIMITS.get(name))

    with ThreadPoolExecutor(source.streams) as pool:
        files = dict(zip(present, pool.map(read, present), strict=True))
    problems = []
    for name, data in files.items():
        try:
            check_not_a_pointer(data)
        except MalformedError as error:
            problems.append(f"{name} {error}. Upload the real file.")
    refuse(source.label, problems)
    return files


def uses_versioned_files(source: Source) -> bool:
    """Whether a file such as config.4.0.0.json takes the place of the plain one, which earlier releases read."""
    return any(_stored_name(source, name) != name for name in _VERSION_LISTS)


def _stored_name(source: Source, name: str) -> str:
    if name not in _VERSION_LISTS or not any(map(_VERSIONED.fullmatch, source.files)):
        return name
    settings, key = _VERSION_LISTS[name]
    if settings not in source.files:
        return name
    listed = parse_object(source.label, settings, read_whole(source, settings, _LIMITS.get(settings))).get(key)
    matches = (_VERSIONED.fullmatch(str(each)) for each in (listed if isinstance(listed, list) else ()))
    options = {match[2]: match[0] for match in matches if match and f"{match[1]}.json" == name}
    chosen, installed = name, _numbers(version("transformers"))
    # transformers sorts the versions as text, and stops at the first that is too new.
    for number in sorted(options):
        if _numbers(number) > installed:
            break
        chosen = options[number]
    if chosen != name and chosen not in source.files:
        raise RefusedError(
            f"{source.label}: {settings} names {shown(chosen)} under {key}, but there is no such file. "
            "Upload it, or remove the key."
        )
    return chosen


def _numbers(release: str) -> tuple[int, ...]:
    return tuple(int(part) for part in release.split(".") if part.isdigit())


def parse_object(label: str, name: str, data: bytes) -> dict[str, Any]:
    """Reads as transformers does, so that what passes here loads there."""
    try:
        document = json.loads(data.decode())
    except json.JSONDecodeError as error:
        reason = f"{error.msg.split(' (')[0]} at line {error.lineno}, column {error.colno}"
    except (ValueError, RecursionError):
        reason = "it is not plain UTF-8 JSON"
    else:
        if isinstance(document, dict):
            return document
        reason = "it is not a JSON object"
    raise RefusedError(f"{label}: {name} cannot be read: {reason}. Repair it, or copy it from the base model.")


def parse_settings(label: str, name: str, data: bytes) -> dict[str, Any]:
    """As `parse_object`, for a document that is written out again."""
    level: list[Any] = [document := parse_object(label, name, data)]
    for _ in range(_DEEPEST):
        nested = (node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list))
        level = [child for children in nested for child in children]
    if level:
        raise RefusedError(f"{label}: {name} is nested too deeply to be real. Copy it from the base model.")
    return document


def encode(document: dict[str, Any]) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()
