"""Where weights come from. After normalization a source is a Hub repo id or an absolute folder."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from pydantic import ValidationInfo

ADAPTER_CONFIG = "adapter_config.json"

_WEIGHTS = re.compile(r"model([-.].*)?\.safetensors.*|pytorch_model([-.].*)?\.bin.*")
_NAME = r"\w(?:[\w.-]{0,94}\w)?"
_REPO_ID = re.compile(rf"(?:{_NAME}/)?{_NAME}", re.ASCII)
_HUB_URL = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/(?P<repo>[^/?#]+(?:/(?!tree/)[^/?#]+)?)"
    r"(?:/(?:tree|commit)/(?P<revision>[^?#]+?))?/?(?:[?#].*)?"
)


def is_folder(source: str) -> bool:
    return source.startswith("/")


def has_weights(files: Collection[str]) -> bool:
    """Of a whole model, by the names of a source's files."""
    return any(map(_WEIGHTS.fullmatch, files))


def is_adapter(files: Collection[str]) -> bool:
    return ADAPTER_CONFIG in files and not has_weights(files)


def split_url(text: str) -> tuple[str, str | None]:
    """The repo id and the revision in a Hub URL. Other text comes back as it is."""
    match = _HUB_URL.fullmatch(text.strip())
    return (match["repo"].removesuffix(".git"), match["revision"]) if match else (text.strip(), None)


def parse_source(text: str, beside: Path | None) -> str:
    """A repo id or an absolute folder. Relative folders are looked for in `beside`."""
    source, _ = split_url(text)
    if not source.isprintable() or not 0 < len(source) <= 1024:
        raise ValueError("must be a Hugging Face repo id such as owner/name, its URL, or a folder")
    if source.startswith("/"):
        return source.rstrip("/") or "/"
    if beside is not None:
        folder = Path.home() / source[2:] if source.startswith("~/") else beside / source
        if source.startswith((".", "~/")) or os.path.isdir(folder):  # noqa: PTH112 (Path's raises for a long name)
            return _resolved(folder)
    if not _REPO_ID.fullmatch(source) or ".." in source:
        raise ValueError("must be a Hugging Face repo id such as owner/name, its URL, or a folder")
    return source


def _resolved(folder: Path) -> str:
    try:
        return os.fsencode(folder.resolve()).decode()
    except (OSError, RuntimeError):
        raise ValueError("leads to no folder: look for a loop of symbolic links") from None
    except UnicodeError:
        raise ValueError("leads to a folder whose path is not UTF-8: rename it") from None


def normalize_source(text: str, info: ValidationInfo) -> str:
    return parse_source(text, (info.context or {}).get("beside"))
