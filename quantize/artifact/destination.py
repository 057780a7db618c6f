"""The folder or S3 prefix that an artifact is written to, with the rules for resuming and overwriting.

While a build runs, `.slipway-build/` holds a claim and a receipt for each finished shard. The claim lists the files
that the build may write, and outlines the artifact so that an engine can load each shard as soon as it is built. The
manifest is written last.
"""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Self, cast

from pydantic import BaseModel, ValidationError

from quantize.artifact.layout import INDEX, PRODUCER
from quantize.artifact.shard_writer import WrittenFile
from quantize.formats.tensors import brief_list
from storage.folder_store import FolderStore
from storage.manifest import (
    CLAIM_KEY,
    MANIFEST,
    WORK_PREFIX,
    ArtifactOutline,
    BuildClaim,
    FileRecord,
    Manifest,
    claimed_names,
    parse_manifest,
)
from storage.store import ObjectInfo, Store
from submission.errors import RefusedError, SlipwayError
from submission.plan import ARTIFACT_FORMAT, BUILDER_VERSION, build_digest
from submission.spec import Profile, Role

if TYPE_CHECKING:
    from storage.s3 import S3Store

# transformers would load this in place of the artifact's shards.
_SINGLE_FILE = "model.safetensors"
_CHECKSUM_THREADS = 8


@dataclass(frozen=True)
class BuildIdentity:
    """The inputs of an artifact. Two artifacts with the same identity have the same bytes."""

    commit: str
    profile: Profile
    role: Role
    base_commit: str | None = None
    subfolder: str = ""
    base_subfolder: str = ""
    # None until the checkpoint has been read.
    merge_version: int | None = None
    # True if the artifact holds a LoRA alone, without its base.
    unmerged: bool = False

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> Self:
        return cls(**{field.name: getattr(manifest, field.name) for field in fields(cls)})

    @property
    def digest(self) -> str:
        return build_digest(**asdict(replace(self, merge_version=self.merge_version or 1)))

    def matches(self, manifest: Manifest) -> bool:
        """Returns whether the manifest has this identity.

        A `merge_version` of None matches any, unless an earlier builder wrote the manifest.
        """
        found = self.from_manifest(manifest)
        if self.merge_version is None and manifest.builder_version >= BUILDER_VERSION:
            found = replace(found, merge_version=None)
        return manifest.format == ARTIFACT_FORMAT and found == self


class _Receipt(BaseModel):
    """Proof that the build with this `digest` finished a shard. `version` is the shard's `ObjectInfo.version`."""

    digest: str
    version: str
    written: WrittenFile


class Destination:
    def __init__(self, store: Store, identity: BuildIdentity) -> None:
        self.store, self.identity = store, identity
        self._bucket = None if isinstance(store, FolderStore) else cast("S3Store", store)
        self.entries = self._list()
        data = store.get(MANIFEST) if MANIFEST in self.entries else None
        self._existing = parse_manifest(data) if data else None
        # The manifest if it is this artifact's, and the files that match their checksums in it.
        self.manifest = self._existing if self._existing and identity.matches(self._existing) else None
        self._intact = self._intact_files(self.manifest) if self.manifest else {}
        self.finished = self.manifest is not None and len(self._intact) == len(self.manifest.files)

    def begin(self, names: list[str], outline: ArtifactOutline | None = None) -> dict[str, WrittenFile]:
        """Claims these file names, deletes stale files, and returns the files that an earlier build finished."""
        owned = self._owned_names(names)
        if foreign := [name for name in (*names, _SINGLE_FILE) if name in self.entries and name not in owned]:
            raise RefusedError(
                f"{self.store.uri} already holds {brief_list(foreign)}, which no build put there and none will "
                "overwrite. Choose an empty destination."
            )
        claimed = sorted(owned | set(names))
        self.store.put(CLAIM_KEY, BuildClaim(names=claimed, outline=outline).model_dump_json().encode())
        kept = {name: written for name in names if (written := self._reusable(name))}
        for name in kept.keys() & self._intact.keys():
            self.write_receipt(name, kept[name])
        self.store.delete([MANIFEST] if MANIFEST in self.entries else [])
        self.store.delete([name for name in owned if name in self.entries and name not in kept])
        self._abort_uploads(claimed)
        return kept

    def write_receipt(self, name: str, written: WrittenFile) -> None:
        if entry := self.store.entry(name):
            receipt = _Receipt(digest=self.identity.digest, version=entry.version, written=written)
            self.store.put(f"{WORK_PREFIX}{name}.json", receipt.model_dump_json().encode())

    def finish(self, manifest: Manifest) -> None:
        entries = self._list()
        if lost := [name for name, file in manifest.files.items() if not _has_size(entries.get(name), file)]:
            raise SlipwayError(
                f"{brief_list(lost)} vanished from {self.store.uri} during the build. Stop what deletes it, and retry."
            )
        # If the response to starting an upload was lost, the retry started a second upload.
        self._abort_uploads(list(manifest.files))
        data = _encode(manifest)
        if self._bucket:
            self._bucket.put_with_note(MANIFEST, data, _etag_fingerprint(manifest, entries))
        else:
            self.store.put(MANIFEST, data)
        self.clear_work_folder()

    def discard(self) -> None:
        """Removes the files of an unfinished build, and no others."""
        names = claimed_names(self.store)
        if self.store.entry(MANIFEST) is None:
            self.store.delete(names)
            self._abort_uploads(names)
        self.clear_work_folder()

    def clear_work_folder(self) -> None:
        if isinstance(self.store, FolderStore):
            FolderStore(self.store.root / WORK_PREFIX).clear()
        else:
            self.store.delete([entry.key for entry in self.store.entries(WORK_PREFIX)])

    def _abort_uploads(self, names: list[str]) -> None:
        # Credentials may be allowed to write a prefix, but not to list the bucket's uploads.
        with suppress(SlipwayError):
            self.store.abort_uploads([*names, MANIFEST])

    def _list(self) -> dict[str, ObjectInfo]:
        entries = self.store.top_level_entries() if isinstance(self.store, FolderStore) else self.store.entries()
        return {entry.key: entry for entry in (*entries, *self.store.entries(WORK_PREFIX))}

    def _intact_files(self, manifest: Manifest) -> dict[str, FileRecord]:
        """Returns the intact files. Each is read and checksummed, unless its ETag in S3 is unchanged."""
        sized = {name: file for name, file in manifest.files.items() if _has_size(self.entries.get(name), file)}
        if self._bucket and self._bucket.note(MANIFEST) == _etag_fingerprint(manifest, self.entries):
            return sized
        with ThreadPoolExecutor(_CHECKSUM_THREADS) as pool:
            found = dict(zip(sized, pool.map(self._checksum, sized), strict=True))
        return {name: file for name, file in sized.items() if found[name] == file}

    def _checksum(self, name: str) -> FileRecord:
        with self.store.open_read(name) as stream:
            return FileRecord.from_stream(stream)

    def _owned_names(self, names: list[str]) -> set[str]:
        """Returns the names of the files that a build wrote, and that may therefore be overwritten."""
        owned = set(self._existing.files if self._existing else ())
        if CLAIM_KEY in self.entries:
            owned |= set(claimed_names(self.store))
        named_by_digest = self.store.uri.rstrip("/").endswith(f"/{self.identity.digest}")
        lost_manifest = not owned and (MANIFEST in self.entries or self._has_our_index())
        return owned | set(names) if named_by_digest or lost_manifest else owned

    def _has_our_index(self) -> bool:
        with suppress(ValueError, LookupError, TypeError):
            if INDEX in self.entries:
                return bool(json.loads(self.store.get(INDEX) or b"")["metadata"]["producer"] == PRODUCER)
        return False

    def _reusable(self, name: str) -> WrittenFile | None:
        if self.manifest and name in self._intact:
            return WrittenFile(record=self._intact[name], worst_error=self.manifest.worst_error)
        entry, key = self.entries.get(name), f"{WORK_PREFIX}{name}.json"
        if entry is None or key not in self.entries:
            return None
        try:
            receipt = _Receipt.model_validate_json(self.store.get(key) or b"")
        except ValidationError:
            return None
        if (receipt.digest, receipt.version) != (self.identity.digest, entry.version):
            return None
        # A folder is not synced to disk, so after a power cut a receipt can outlive the data.
        return receipt.written if self._bucket or self._checksum(name) == receipt.written.record else None


def _has_size(entry: ObjectInfo | None, file: FileRecord) -> bool:
    return entry is not None and entry.size == file.size


def _encode(manifest: Manifest) -> bytes:
    return (manifest.model_dump_json(indent=2) + "\n").encode()


def _etag_fingerprint(manifest: Manifest, entries: dict[str, ObjectInfo]) -> str:
    """Hashes the manifest with the files' ETags. ETags differ between copies, so the manifest cannot hold them."""
    versions = [entries[name].version if name in entries else None for name in manifest.files]
    return hashlib.sha256(_encode(manifest) + json.dumps(versions).encode()).hexdigest()
