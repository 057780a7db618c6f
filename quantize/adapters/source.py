"""Opens a model's source. An adapter and its base model are presented as one source."""

import threading

from quantize.adapters.base_finder import BaseFinder, Opener, ResolvedBase
from quantize.formats.tensors import brief_list
from quantize.formats.tokenizer_files import TOKENIZER_FILES, VOCABULARY_FILES
from storage.source import Reader, Source, open_source
from submission.errors import RefusedError
from submission.sources import ADAPTER_WEIGHTS, has_model_files, has_weights, is_adapter, model_folders
from submission.spec import BASE_PREFIX, Role


class AdapterSource:
    """A source with the base model's files, overlaid by the adapter's weights, tokenizer and generation config."""

    def __init__(self, adapter: Source, base: ResolvedBase, role: Role = "model") -> None:
        self.adapter, self.base, self.notes = adapter, base.opened, base.notes
        self.base_repo, self.base_revision = base.repo, base.revision
        # The submission's field that names another base.
        self.base_field = f"{BASE_PREFIX[role]}_repo"
        self.label = adapter.label if self.base.label == adapter.label else f"{adapter.label} on {self.base.label}"
        overlaid = (*ADAPTER_WEIGHTS, *TOKENIZER_FILES, "generation_config.json")
        self.adapter_files = {name: size for name, size in adapter.files.items() if name in overlaid}
        # The files of two tokenizers do not mix.
        hidden = (*ADAPTER_WEIGHTS, *(TOKENIZER_FILES if self.adapter_files.keys() & VOCABULARY_FILES else ()))
        self.files = {name: size for name, size in self.base.files.items() if name not in hidden} | self.adapter_files

    @property
    def commit(self) -> str:
        return self.adapter.commit

    @property
    def max_readers(self) -> int:
        return self.base.max_readers

    def open(self, name: str) -> Reader:
        return (self.adapter if name in self.adapter_files else self.base).open(name)

    def nested_files(self) -> list[str]:
        return []

    def quantized_from(self) -> str | None:
        return None

    def require_unchanged(self) -> None:
        self.adapter.require_unchanged()
        self.base.require_unchanged()


def open_model(
    source: str,
    revision: str,
    token: str | None,
    base: str | None = None,
    base_revision: str = "main",
    stop: threading.Event | None = None,
    *,
    role: Role = "model",
    open_base: Opener | None = None,
) -> Source:
    """Opens a whole model, or an adapter together with its base: `base`, or else the one that the adapter names."""
    opened, prefix = open_source(source, revision, token, stop), BASE_PREFIX[role]
    if is_adapter(opened.files):
        open_base = open_base or (lambda repo, at: open_source(repo, at, token, stop))
        return AdapterSource(opened, BaseFinder(opened, source, open_base, prefix).find(base, base_revision), role)
    if not has_model_files(opened.files) and (folders := model_folders(opened.nested_files())):
        raise RefusedError(
            f"{opened.label} has no model at its top level, but has one in {brief_list(folders)}. "
            f"Name the folder with {role}_subfolder, or give its URL or path."
        )
    if has_weights(opened.files) and (base or base_revision != "main"):
        raise RefusedError(
            f"A base is given, but {opened.label} is no adapter. Leave {prefix}_repo and {prefix}_revision out."
        )
    return opened
