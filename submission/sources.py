"""Model sources. A normalized source is an absolute folder, a Hub repo id, or `owner/name//subfolder`."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from urllib.parse import unquote

from submission.errors import RefusedError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_SAFETENSORS = "adapter_model.safetensors"
ADAPTER_WEIGHTS = (ADAPTER_SAFETENSORS, "adapter_model.bin")

_WEIGHTS = re.compile(r"model([-.].*)?\.safetensors.*|pytorch_model([-.].*)?\.bin.*")
_NAME = r"\w(?:[\w.-]{0,94}\w)?"
_REPO_ID = re.compile(rf"(?:{_NAME}/)?{_NAME}", re.ASCII)
# As on the Hub's pages, a slash within a revision is written %2F, except in a git ref such as refs/pr/3.
_HUB_URL = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/(?P<repo>[^/?#]+(?:/(?!tree/)[^/?#]+)?)"
    r"(?:/(?:tree|commit)/(?P<revision>(?:refs/[^/?#]+/)?[^/?#]+)(?P<subfolder>/[^?#]*)?)?/?(?:[?#].*)?"
)
_INVALID_SOURCE = "must be a Hugging Face repo id such as owner/name, its URL, or a folder"


class UnavailableError(RefusedError):
    """A source, a revision of it or an adapter's base cannot be found. Its content may well be valid."""


def is_folder(source: str) -> bool:
    return source.startswith("/")


def has_weights(files: Collection[str]) -> bool:
    """Returns whether these file names include the weights of a whole model."""
    return any(map(_WEIGHTS.fullmatch, files))


def is_adapter(files: Collection[str]) -> bool:
    """Returns whether transformers would apply an adapter. Beside a whole model, that takes the adapter's weights."""
    return ADAPTER_CONFIG in files and (any(name in files for name in ADAPTER_WEIGHTS) or not has_weights(files))


def has_model_files(files: Collection[str]) -> bool:
    return has_weights(files) or ADAPTER_CONFIG in files


def model_folders(paths: Collection[str]) -> list[str]:
    """Returns the folders in which these paths show a model or an adapter."""
    return sorted({folder for folder, _, name in (path.rpartition("/") for path in paths) if has_model_files([name])})


def join_subfolder(source: str, subfolder: str | None) -> str:
    if not subfolder:
        return source
    return f"{source.rstrip('/')}/{subfolder}" if is_folder(source) or "//" in source else f"{source}//{subfolder}"


def split_subfolder(source: str) -> tuple[str, str]:
    """Returns the repo and the subfolder, which is empty for a repo's top level and for a local folder."""
    repo, _, subfolder = (source, "", "") if is_folder(source) else source.partition("//")
    return repo, subfolder


def validate_subfolder(text: str) -> str:
    """Returns the path without `./` and outer slashes."""
    parts = [part for part in text.strip().split("/") if part not in ("", ".")]
    if ".." in parts or "\\" in text or not text.isprintable() or len(text) > 512:
        raise ValueError("must be a path inside the repo, such as checkpoint-500")
    return "/".join(parts)


def split_url(text: str) -> tuple[str, str | None]:
    """Returns the source and the revision that a Hub URL names. Other text comes back as it is."""
    if not (match := _HUB_URL.fullmatch(text.strip())):
        return text.strip(), None
    subfolder = unquote(match["subfolder"] or "").strip("/")
    revision = match["revision"] and unquote(match["revision"])
    return join_subfolder(match["repo"].removesuffix(".git"), subfolder), revision


def parse_source(text: str, beside: Path | None) -> str:
    """Returns the normalized source. Relative folders are looked for in `beside`."""
    source, _ = split_url(text)
    if not source.isprintable() or not 0 < len(source) <= 1024:
        raise ValueError(_INVALID_SOURCE)
    if source.startswith("/"):
        return source.rstrip("/") or "/"
    if beside is not None:
        folder = Path.home() / source[2:] if source.startswith("~/") else beside / source
        if source.startswith((".", "~/")) or os.path.isdir(folder):  # noqa: PTH112 (Path's raises for a long name)
            return _resolve_folder(folder)
    repo, subfolder = split_subfolder(source)
    if not _REPO_ID.fullmatch(repo) or ".." in repo:
        raise ValueError(_INVALID_SOURCE)
    return join_subfolder(repo, validate_subfolder(subfolder))


def _resolve_folder(folder: Path) -> str:
    try:
        return os.fsencode(folder.resolve()).decode()
    except (OSError, RuntimeError):
        raise ValueError("leads to no folder: look for a loop of symbolic links") from None
    except UnicodeError:
        raise ValueError("leads to a folder whose path is not UTF-8: rename it") from None
