"""An adapter and its base, as one source."""

import threading
from pathlib import PurePosixPath

from quantize.adapters.settings import Settings
from quantize.tensors import shown
from quantize.tokenizer import TOKENIZER_FILES, VOCABULARY_FILES
from storage.source import Reader, Source, open_source
from submission.errors import RefusedError
from submission.sources import is_adapter, is_folder, parse_source
from submission.spec import check_revision

WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


class Merged:
    """The base's files, under those of the adapter that take their place."""

    def __init__(self, adapter: Source, base: Source, base_repo: str) -> None:
        if is_adapter(base.files):
            raise RefusedError(f"{base.label}, the base of {adapter.label}, is itself an adapter. Name a whole model.")
        self.adapter, self.base, self.base_repo = adapter, base, base_repo
        self.label = f"{adapter.label} on {base.label}"
        own = (*WEIGHTS, *TOKENIZER_FILES, "generation_config.json")
        self._own = {name: size for name, size in adapter.files.items() if name in own}
        # The files of two tokenizers do not mix.
        hidden = (*WEIGHTS, *(TOKENIZER_FILES if self._own.keys() & VOCABULARY_FILES else ()))
        self.files = {name: size for name, size in base.files.items() if name not in hidden} | self._own

    @property
    def commit(self) -> str:
        return self.adapter.commit

    @property
    def streams(self) -> int:
        return self.base.streams

    def open(self, name: str) -> Reader:
        return (self.adapter if name in self._own else self.base).open(name)

    def confirm(self) -> None:
        self.adapter.confirm()
        self.base.confirm()


def open_model(
    source: str,
    revision: str,
    token: str | None,
    base: str | None = None,
    base_revision: str = "main",
    stop: threading.Event | None = None,
) -> Source:
    """A whole model as it is, and an adapter with its base."""
    opened = open_source(source, revision, token, stop)
    if not (named := base_of(opened, source, base, base_revision)):
        return opened
    return Merged(opened, open_source(*named, token, stop), named[0])


def base_of(opened: Source, source: str, base: str | None, base_revision: str) -> tuple[str, str] | None:
    """The repo and revision of the base, if `opened` is an adapter: `base`, or else the one that it names itself."""
    if not is_adapter(opened.files):
        if base or base_revision != "main":
            raise RefusedError(
                f"A base is given, but {opened.label} is no adapter. Leave base_repo and base_revision out."
            )
        return None
    settings = Settings.read(opened)
    if base:
        return base, base_revision
    named, revision = settings.document.get("base_model_name_or_path"), settings.document.get("revision")
    try:
        base = parse_source(named if isinstance(named, str) else "", beside=None)
        # What an outsider uploads never gets to name a path of this machine.
        if is_folder(base) and not is_folder(source):
            raise ValueError("a folder")
        if base_revision == "main" and revision and not is_folder(base):
            base_revision = check_revision(str(revision))
    except ValueError:
        example = (
            f", such as owner/{PurePosixPath(named).name}" if isinstance(named, str) and named.isprintable() else ""
        )
        found = f"{shown(named)}{f' at {shown(revision)}' if revision else ''}"
        raise settings.refusal(
            f"names its base as {found}, which is no repo on the Hub. Name it with base_repo (or --base){example[:80]}"
        ) from None
    return base, base_revision
