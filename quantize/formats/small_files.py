"""Reads and parses a checkpoint's small files, such as config.json, as transformers would."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from quantize.formats.tensors import brief
from storage.source import Source, read_small_file
from submission.errors import RefusedError, refuse_if_any

CONFIG = "config.json"
# In a config.json, these would make transformers look for other files, or pick code that a server may lack.
DROPPED_KEYS = ("transformers_weights", "configuration_files", "_attn_implementation", "attn_implementation")

# Versioned files, such as config.4.0.0.json, are chosen as this release would. The build image has no transformers.
TRANSFORMERS_VERSION = "5.27.1"
# Maps a file to the settings file and key that list its versions. transformers takes the newest that it supports.
_VERSION_LISTS = {
    "config.json": ("config.json", "configuration_files"),
    "tokenizer.json": ("tokenizer_config.json", "fast_tokenizer_files"),
}
_VERSIONED = re.compile(r"(config|tokenizer)\.([0-9]{1,9}(?:\.[0-9]{1,9}){0,3})\.json")

_MAX_DEPTH = 32
# Size limits. Real files have a few kB, or about 100 kB if they list modules. Parsed, they take far more memory.
_MAX_BYTES = dict.fromkeys((CONFIG, "generation_config.json", "adapter_config.json", "special_tokens_map.json"), 2**20)

LFS_POINTER_PREFIX = b"version https://git-lfs"
IS_LFS_POINTER = "is a Git LFS pointer, not the file itself (`git lfs pull` fetches it)"


def read_files(source: Source, names: tuple[str, ...]) -> dict[str, bytes]:
    """Reads those of `names` that the source has, each in the version that transformers would read."""
    present = {name: stored for name in names if (stored := _stored_name(source, name)) in source.files}

    def read(name: str) -> bytes:
        return read_small_file(source, present[name], _MAX_BYTES.get(name))

    with ThreadPoolExecutor(source.max_readers) as pool:
        files = dict(zip(present, pool.map(read, present), strict=True))
    pointers = [name for name, data in files.items() if data.startswith(LFS_POINTER_PREFIX)]
    refuse_if_any(source.label, [f"{name} {IS_LFS_POINTER}. Upload the real file." for name in pointers])
    return files


def uses_versioned_files(source: Source) -> bool:
    """Returns whether a file such as config.4.0.0.json replaces the plain one. Earlier releases ignored that."""
    return any(_stored_name(source, name) != name for name in _VERSION_LISTS)


def _stored_name(source: Source, name: str) -> str:
    if name not in _VERSION_LISTS or not any(map(_VERSIONED.fullmatch, source.files)):
        return name
    settings, key = _VERSION_LISTS[name]
    if settings not in source.files:
        return name
    listed = parse_object(source.label, settings, read_small_file(source, settings, _MAX_BYTES.get(settings))).get(key)
    matches = (_VERSIONED.fullmatch(str(each)) for each in (listed if isinstance(listed, list) else ()))
    options = {match[2]: match[0] for match in matches if match and f"{match[1]}.json" == name}
    chosen, installed = name, _parse_version(TRANSFORMERS_VERSION)
    # transformers sorts the versions as text, and stops at the first that is too new.
    for number in sorted(options):
        if _parse_version(number) > installed:
            break
        chosen = options[number]
    if chosen != name and chosen not in source.files:
        raise RefusedError(
            f"{source.label}: {settings} names {brief(chosen)} under {key}, but there is no such file. "
            "Upload it, or remove the key."
        )
    return chosen


def _parse_version(release: str) -> tuple[int, ...]:
    return tuple(int(part) for part in release.split(".") if part.isdigit())


def parse_object(label: str, name: str, data: bytes) -> dict[str, Any]:
    """Parses a JSON object as transformers does, so that a file that passes here loads there."""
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
    """Parses a JSON object that will be serialized again, and therefore limits its nesting."""
    level: list[Any] = [document := parse_object(label, name, data)]
    for _ in range(_MAX_DEPTH):
        nested = (node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list))
        level = [child for children in nested for child in children]
    if level:
        raise RefusedError(f"{label}: {name} is nested too deeply to be real. Copy it from the base model.")
    return document


def dump_json(document: dict[str, Any]) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()
