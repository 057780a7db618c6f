"""Finds and opens the base model that an adapter is merged into, or explains why there is none."""

import math
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath

from quantize.adapters.config import AdapterConfig
from quantize.formats.small_files import CONFIG, parse_settings, read_files
from quantize.formats.tensor_reader import TensorReader
from quantize.formats.tensors import FLOATS, Tensor, brief, brief_list
from quantize.formats.weight_files import find_weights
from storage.source import Source
from submission.errors import GatedRepoError, HiddenRepoError, RefusedError
from submission.sources import ADAPTER_CONFIG, UnavailableError, has_weights, is_folder, model_folders, parse_source
from submission.spec import validate_revision

# Opens a source at a revision.
Opener = Callable[[str, str], Source]

# Unsloth used to write this as the revision of every base. It names no branch.
_UNSLOTH_REVISION = "unsloth"
_IF_MERGED = f"If the whole weights already hold the adapter, delete {ADAPTER_CONFIG}."
_COMPARED_NORMS = 4
_COMPARED_VALUES = 4096
# Allows for a conversion between bf16 and fp16.
_NORM_TOLERANCE = 2**-7


@dataclass(frozen=True)
class ResolvedBase:
    repo: str
    revision: str
    opened: Source
    # Warnings for the submitter about this choice.
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class BaseFinder:
    adapter: Source
    # The adapter's own repo or folder.
    source: str
    open: Opener
    # The prefix of the submission's fields for the base: "base" or "reward_base".
    prefix: str

    def find(self, given: str | None, revision: str) -> ResolvedBase:
        """Returns `given`, or else the model that transformers would load the adapter onto."""
        settings = AdapterConfig.read(self.adapter)
        if given:
            base = ResolvedBase(given, revision, self._open_model(given, revision))
            if _is_quantized(base.opened):
                raise self._quantized_error(base, "")
            return base
        has_own_weights = has_weights(self.adapter.files)
        if has_own_weights and is_folder(self.source) and CONFIG in self.adapter.files:
            note = "It holds an adapter beside whole weights. As in transformers, the adapter is applied to them."
            base = ResolvedBase(self.source, "main", self.adapter, (f"{note} {_IF_MERGED}",))
        else:
            note = "It holds an adapter beside whole weights. As in transformers, the adapter and its base are served."
            repo, named_revision = self._declared_base(settings, revision)
            with self._add_context(f"{self.adapter.label} names it as its base"):
                opened = self._open_model(repo, named_revision)
            base = ResolvedBase(repo, named_revision, opened, (f"{note} {_IF_MERGED}",) if has_own_weights else ())
        if not _is_quantized(base.opened):
            return base
        if revision != "main":
            raise self._quantized_error(base, f", so {self.prefix}_revision cannot pin it")
        return self._original_of(base)

    def _declared_base(self, settings: AdapterConfig, revision: str) -> tuple[str, str]:
        named, pinned = settings.document.get("base_model_name_or_path"), settings.document.get("revision")
        try:
            repo = parse_source(named if isinstance(named, str) else "", beside=None)
            # A repo on the Hub must never make Slipway read a local path.
            if is_folder(repo) and not is_folder(self.source):
                raise ValueError("a folder")
        except ValueError:
            name = PurePosixPath(named).name[:80] if isinstance(named, str) and named.isprintable() else ""
            found = f"names its base as {brief(named)}, which is no repo on the Hub" if named else "names no base"
            raise UnavailableError(
                f"{self.adapter.label}: {ADAPTER_CONFIG} {found}. {self._remedy(name and f'owner/{name}')}"
            ) from None
        if revision != "main" or pinned in (None, "", _UNSLOTH_REVISION) or is_folder(repo):
            return repo, revision
        try:
            return repo, validate_revision(str(pinned))
        except ValueError as error:
            raise UnavailableError(
                f"{self.adapter.label}: {ADAPTER_CONFIG} gives its base's revision as {brief(pinned)}, which {error}. "
                f"{self._remedy()}"
            ) from None

    def _open_model(self, repo: str, revision: str) -> Source:
        opened = self.open(repo, revision)
        if has_weights(opened.files):
            return opened
        subject = f"{opened.label}, the base of {self.adapter.label},"
        if ADAPTER_CONFIG in opened.files:
            raise RefusedError(f"{subject} is itself an adapter. Name a whole model with {self.prefix}_repo.")
        if folders := model_folders(opened.nested_files()):
            raise RefusedError(
                f"{subject} has a model only in {brief_list(folders)}. "
                f"Give {self.prefix}_repo, and name the folder with {self.prefix}_subfolder."
            )
        raise RefusedError(f"{subject} has no weights that transformers loads. {self._remedy()}")

    def _original_of(self, quantized: ResolvedBase) -> ResolvedBase:
        """Returns the model that a QLoRA's base was quantized from, which the adapter is merged into."""
        try:
            repo = parse_source(quantized.opened.quantized_from() or "", beside=None)
        except ValueError:
            repo = ""
        if not repo or is_folder(repo):
            raise self._quantized_error(quantized, ", and no model card says from which model")
        with self._add_context(f"It is the original of {quantized.repo}, the quantized base of {self.adapter.label}"):
            original = self._open_model(repo, "main")
        if _is_quantized(original):
            raise self._quantized_error(quantized, f", and so is {repo}, which its card names")
        if name := _differing_norm(quantized.opened, original):
            raise self._quantized_error(
                quantized, f". Its card names {repo}, but that has other weights ({brief(name)})"
            )
        note = f"Its base {quantized.repo} is quantized, so it is merged into {repo}"
        return ResolvedBase(repo, "main", original, (*quantized.notes, f"{note}, which the Hub gives as the original."))

    def _quantized_error(self, base: ResolvedBase, detail: str) -> UnavailableError:
        return UnavailableError(
            f"{base.opened.label}, the base of {self.adapter.label}, is already quantized{detail}. "
            f"Name the 16-bit original with {self.prefix}_repo (or --base)."
        )

    def _remedy(self, example: str = "") -> str:
        remedy = f"Name the base with {self.prefix}_repo (or --base){example and f', such as {example}'}."
        return f"{remedy} {_IF_MERGED}" if has_weights(self.adapter.files) else remedy

    @contextmanager
    def _add_context(self, why: str) -> Iterator[None]:
        """Adds to an error where the repo's name came from, since the submitter did not write it."""
        try:
            yield
        except (GatedRepoError, HiddenRepoError, UnavailableError) as error:
            error.cause += f" {why}. {self._remedy()}"
            raise


def _is_quantized(source: Source) -> bool:
    data = read_files(source, (CONFIG,)).get(CONFIG, b"{}")
    config = parse_settings(source.label, CONFIG, data)
    parts = (config, config.get("text_config"))
    return any(isinstance(part, dict) and part.get("quantization_config") for part in parts)


def _differing_norm(quantized: Source, original: Source) -> str | None:
    """Returns the name of a norm weight that differs between the models, or None.

    The Hub also lists a quantized fine-tune as a quantization of its base. Quantizing alone leaves the norms unchanged.
    """
    in_quantized, in_original = find_weights(quantized).tensors, find_weights(original).tensors
    shared = sorted(name for name in in_quantized.keys() & in_original.keys() if name.endswith("norm.weight"))
    for name in shared[-_COMPARED_NORMS:]:
        one, other = in_quantized[name], in_original[name]
        if one.shape != other.shape:
            return name
        if {one.dtype, other.dtype} <= FLOATS.keys():
            pairs = zip(_first_values(quantized, one), _first_values(original, other), strict=True)
            if not all(math.isclose(*pair, rel_tol=_NORM_TOLERANCE, abs_tol=1e-6) for pair in pairs):
                return name
    return None


def _first_values(source: Source, tensor: Tensor) -> tuple[float, ...]:
    with TensorReader(source) as reader:
        data = next(reader.blocks(tensor), memoryview(b"")).tobytes()
    count = min(tensor.elements, _COMPARED_VALUES)
    if tensor.dtype == "BF16":  # the upper half of a float32
        data = b"".join(b"\0\0" + data[2 * index : 2 * index + 2] for index in range(count))
    return struct.unpack_from(f"<{count}{'e' if tensor.dtype == 'F16' else 'f'}", data)
