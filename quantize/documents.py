"""A checkpoint's small files."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from quantize.tensors import MalformedError
from storage.source import Source, read_whole
from submission.errors import RefusedError, refuse

# In a config.json, these would make transformers look for other files, or pick code that a server may lack.
DROPPED = ("transformers_weights", "configuration_files", "_attn_implementation", "attn_implementation")

_DEEPEST = 32
# Real ones have a few kB, or some 100 kB where they list modules. Parsing takes many times a file's size.
_LIMITS = dict.fromkeys(
    ("config.json", "generation_config.json", "adapter_config.json", "special_tokens_map.json"), 2**20
)


def check_not_a_pointer(start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise MalformedError("is a Git LFS pointer, not the file itself (`git lfs pull` fetches it)")


def read_files(source: Source, names: tuple[str, ...]) -> dict[str, bytes]:
    """Those of `names` that the source has."""
    present = [name for name in names if name in source.files]
    with ThreadPoolExecutor(source.streams) as pool:
        files = dict(
            zip(present, pool.map(lambda name: read_whole(source, name, _LIMITS.get(name)), present), strict=True)
        )
    problems = []
    for name, data in files.items():
        try:
            check_not_a_pointer(data)
        except MalformedError as error:
            problems.append(f"{name} {error}. Upload the real file.")
    refuse(source.label, problems)
    return files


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
