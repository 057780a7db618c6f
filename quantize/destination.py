"""The place that an artifact goes to: what is already there, what may be touched, and the order of the last writes.

While a build runs, `.slipway-build/` holds the names that it may write, an outline, and each finished shard's receipt.
"""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Self, cast

from pydantic import BaseModel, ValidationError

from quantize.layout import INDEX, PRODUCER
from quantize.shards import Written
from quantize.tensors import some
from storage.folder import FolderStore
from storage.manifest import (
    CLAIM,
    MANIFEST,
    WORK,
    Claim,
    FileRecord,
    Manifest,
    Outline,
    claimed_names,
    parse_manifest,
)
from storage.store import Entry, Store
from submission.errors import RefusedError, SlipwayError
from submission.plan import ARTIFACT_FORMAT, BUILDER_VERSION, build_digest
from submission.spec import Profile, Role

if TYPE_CHECKING:
    from storage.s3 import S3Store

# transformers would load this in place of the artifact's shards.
_SHADOW = "model.safetensors"
_CHECKERS = 8


@dataclass(frozen=True)
class Identity:
    """What an artifact is made from. Two with the same identity have the same bytes."""

    commit: str
    profile: Profile
    role: Role
    base_commit: str | None = None
    subfolder: str = ""
    base_subfolder: str = ""
    # None until the checkpoint has been read.
    merge_version: int | None = None

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        return cls(**{field.name: getattr(manifest, field.name) for field in fields(cls)})

    @property
    def digest(self) -> str:
        return build_digest(**asdict(replace(self, merge_version=self.merge_version or 1)))

    def describes(self, manifest: Manifest) -> bool:
        """Whether an earlier release built an artifact rightly is known only once the checkpoint has been read."""
        found = self.of(manifest)
        if self.merge_version is None and manifest.builder_version >= BUILDER_VERSION:
            found = replace(found, merge_version=None)
        return manifest.format == ARTIFACT_FORMAT and found == self


class _Receipt(BaseModel):
    digest: str
    version: str
    written: Written


class Destination:
    def __init__(self, store: Store, identity: Identity) -> None:
        self.store, self.identity = store, identity
        self._bucket = None if isinstance(store, FolderStore) else cast("S3Store", store)
        self.entries = self._list()
        data = store.get(MANIFEST) if MANIFEST in self.entries else None
        self._found = parse_manifest(data) if data else None
        # The manifest, if it is this artifact's, and those of its files that are as it says.
        self.manifest = self._found if self._found and identity.describes(self._found) else None
        self._intact = self._check(self.manifest) if self.manifest else {}

    @property
    def finished(self) -> bool:
        return self.manifest is not None and len(self._intact) == len(self.manifest.files)

    def begin(self, names: list[str], outline: Outline | None = None) -> dict[str, Written]:
        """Makes way for these files, and gives those that an earlier build has already finished."""
        owned = self._owned(names)
        if foreign := [name for name in (*names, _SHADOW) if name in self.entries and name not in owned]:
            raise RefusedError(
                f"{self.store.uri} already holds {some(foreign)}, which no build put there and none will overwrite. "
                "Choose an empty destination."
            )
        claimed = sorted(owned | set(names))
        self.store.put(CLAIM, Claim(names=claimed, outline=outline).model_dump_json().encode())
        kept = {name: written for name in names if (written := self._finished_before(name))}
        for name in kept.keys() & self._intact.keys():
            self.record(name, kept[name])
        self.store.delete([MANIFEST] if MANIFEST in self.entries else [])
        self.store.delete([name for name in owned if name in self.entries and name not in kept])
        self._abandon(claimed)
        return kept

    def record(self, name: str, written: Written) -> None:
        if entry := self.store.entry(name):
            receipt = _Receipt(digest=self.identity.digest, version=entry.version, written=written)
            self.store.put(f"{WORK}{name}.json", receipt.model_dump_json().encode())

    def finish(self, manifest: Manifest) -> None:
        entries = self._list()
        if lost := [name for name, file in manifest.files.items() if _size(entries.get(name)) != file.size]:
            raise SlipwayError(
                f"{some(lost)} vanished from {self.store.uri} during the build. Stop what deletes there, and retry."
            )
        # Where the answer to starting an upload was lost, the retry started a second one.
        self._abandon(list(manifest.files))
        data = _encoded(manifest)
        if self._bucket:
            self._bucket.put_noted(MANIFEST, data, _seal(manifest, entries))
        else:
            self.store.put(MANIFEST, data)
        self.tidy()

    def discard(self) -> None:
        """Removes the files of an unfinished build, and no others."""
        names = claimed_names(self.store)
        if self.store.entry(MANIFEST) is None:
            self.store.delete(names)
            self._abandon(names)
        self.tidy()

    def tidy(self) -> None:
        if isinstance(self.store, FolderStore):
            FolderStore(self.store.root / WORK).clear()
        else:
            self.store.delete([entry.key for entry in self.store.entries(WORK)])

    def _abandon(self, names: list[str]) -> None:
        # Credentials may be allowed to write a prefix, but not to list the bucket's uploads.
        with suppress(SlipwayError):
            self.store.abandon([*names, MANIFEST])

    def _list(self) -> dict[str, Entry]:
        entries = self.store.top_level() if isinstance(self.store, FolderStore) else self.store.entries()
        return {entry.key: entry for entry in (*entries, *self.store.entries(WORK))}

    def _check(self, manifest: Manifest) -> dict[str, FileRecord]:
        """In S3, the seal on the manifest shows that no file was written again since. Otherwise each is read."""
        sized = {name: file for name, file in manifest.files.items() if _size(self.entries.get(name)) == file.size}
        if self._bucket and self._bucket.note(MANIFEST) == _seal(manifest, self.entries):
            return sized
        with ThreadPoolExecutor(_CHECKERS) as pool:
            found = dict(zip(sized, pool.map(self._measure, sized), strict=True))
        return {name: file for name, file in sized.items() if found[name] == file}

    def _measure(self, name: str) -> FileRecord:
        with self.store.reading(name) as stream:
            return FileRecord.of_stream(stream)

    def _owned(self, names: list[str]) -> set[str]:
        """The files here that builds wrote."""
        owned = set(self._found.files if self._found else ())
        if CLAIM in self.entries:
            owned |= set(claimed_names(self.store))
        named_for_it = self.store.uri.rstrip("/").endswith(f"/{self.identity.digest}")
        lost_manifest = not owned and (MANIFEST in self.entries or self._has_our_index())
        return owned | set(names) if named_for_it or lost_manifest else owned

    def _has_our_index(self) -> bool:
        with suppress(ValueError, LookupError, TypeError):
            if INDEX in self.entries:
                return bool(json.loads(self.store.get(INDEX) or b"")["metadata"]["producer"] == PRODUCER)
        return False

    def _finished_before(self, name: str) -> Written | None:
        if self.manifest and name in self._intact:
            return Written(record=self._intact[name], worst_error=self.manifest.worst_error)
        entry, key = self.entries.get(name), f"{WORK}{name}.json"
        if entry is None or key not in self.entries:
            return None
        try:
            receipt = _Receipt.model_validate_json(self.store.get(key) or b"")
        except ValidationError:
            return None
        if (receipt.digest, receipt.version) != (self.identity.digest, entry.version):
            return None
        # A folder is not synced to disk, so after a power cut a receipt can outlive the data.
        return receipt.written if self._bucket or self._measure(name) == receipt.written.record else None


def _size(entry: Entry | None) -> int | None:
    return entry.size if entry else None


def _encoded(manifest: Manifest) -> bytes:
    return (manifest.model_dump_json(indent=2) + "\n").encode()


def _seal(manifest: Manifest, entries: dict[str, Entry]) -> str:
    """Covers the ETags, which cannot go into the manifest itself: they differ between copies of one artifact."""
    versions = [entries[name].version if name in entries else None for name in manifest.files]
    return hashlib.sha256(_encoded(manifest) + json.dumps(versions).encode()).hexdigest()
