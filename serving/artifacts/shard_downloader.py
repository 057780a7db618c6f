"""Shard-by-shard download of an artifact, so that weights can load while the artifact is still being built."""

import json
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

from storage import page_cache
from storage.manifest import (
    CLAIM_KEY,
    MANIFEST,
    WORK_PREFIX,
    ArtifactOutline,
    BuildClaim,
    FileRecord,
    Manifest,
    parse_manifest,
)
from storage.store import Store
from submission.errors import RefusedError, SlipwayError
from submission.plan import ARTIFACT_FORMAT

Key = TypeVar("Key")

_CONFIG, _INDEX = "config.json", "model.safetensors.index.json"
_POLL_SECONDS = 0.2
PARALLEL_FILES = 8
# These errors recur, with a proper message, when the finished artifact is verified.
_DEFERRED_ERRORS = (SlipwayError, ValueError, LookupError, TypeError)


class ShardDownloader:
    """Tracks the shards that have reached a cache folder. One thread polls the store, and others wait for shards."""

    def __init__(self, folder: Path, wait_for_build: bool = False, store_is_local: bool = False) -> None:
        self.folder, self._wait_for_build, self._store_is_local = folder, wait_for_build, store_is_local
        # The model's config and shard list. None if nothing can be loaded until the whole artifact is there.
        self.outline: Future[ArtifactOutline | None] = Future()
        self.verified: dict[str, FileRecord] = {}
        self._changed = threading.Condition()

    def download_shards(self, store: Store, fetch: Callable[[str, FileRecord], bool]) -> None:
        """Calls `fetch` (true on success) for each shard that appears in the store, until the build has finished."""
        started: set[str] = set()

        def download(name: str, manifest: Manifest | None) -> None:
            with suppress(*_DEFERRED_ERRORS):
                record = manifest.files[name] if manifest else _read_shard_record(store, name)
                if fetch(name, record):
                    self._mark_verified({name: record})

        with ExitStack() as stack:
            stack.callback(lambda: None if self.outline.done() else self.outline.set_result(None))
            pool = stack.enter_context(ThreadPoolExecutor(PARALLEL_FILES))
            while (data := store.get(MANIFEST)) or self._wait_for_build:
                manifest = parse_manifest(data) if data else None
                work_files = set() if data else {entry.key for entry in store.entries(WORK_PREFIX)}
                if not self.outline.done() and (manifest or CLAIM_KEY in work_files):
                    with suppress(*_DEFERRED_ERRORS):
                        self.outline.set_result(_read_outline(store, manifest))
                for name in self._shard_names():
                    if name not in started and (manifest or f"{WORK_PREFIX}{name}.json" in work_files):
                        started.add(name)
                        pool.submit(download, name, manifest)
                if data:
                    break
                time.sleep(_POLL_SECONDS)

    def stop_waiting(self) -> None:
        """Gives up on a build that has not finished."""
        self._wait_for_build = False

    def finish(self, manifest: Manifest) -> None:
        """Marks all of the manifest's files as verified. Raises if a file that was loaded early differs from them."""
        outline = self.outline.result()
        used = self.verified | ({_CONFIG: FileRecord.from_bytes(outline.config.encode())} if outline else {})
        if any(manifest.files.get(name) != record for name, record in used.items()):
            raise RefusedError("The artifact changed while it was being loaded. Run `up` again.")
        self._mark_verified(manifest.files)

    def iter_ready(self, needs: Mapping[Key, Collection[str]]) -> Iterator[Key]:
        """Yields each key of `needs` as soon as all of its files are verified."""
        pending = dict(needs)

        def ready() -> list[Key]:
            return [key for key, names in pending.items() if all(name in self.verified for name in names)]

        while pending:
            with self._changed:
                keys = self._changed.wait_for(ready)
            for key in keys:
                del pending[key]
                yield key

    def release(self, name: str) -> None:
        """Deletes a large model's loaded shard if the store is local, usually before the kernel writes it to disk."""
        outline = self.outline.result()
        if self._store_is_local and outline and page_cache.is_too_large_to_cache(outline.size):
            (self.folder / name).unlink(missing_ok=True)

    def _shard_names(self) -> list[str]:
        outline = self.outline.result() if self.outline.done() else None
        return sorted(set(outline.shards.values())) if outline else []

    def _mark_verified(self, files: Mapping[str, FileRecord]) -> None:
        with self._changed:
            self.verified |= files
            self._changed.notify_all()


def _read_shard_record(store: Store, name: str) -> FileRecord:
    return FileRecord(**json.loads(store.get(f"{WORK_PREFIX}{name}.json") or b"")["written"]["record"])


def _read_outline(store: Store, manifest: Manifest | None) -> ArtifactOutline | None:
    if manifest is None:
        return BuildClaim.model_validate_json(store.get(CLAIM_KEY) or b"").outline
    files = {name: store.get(name) or b"" for name in (_CONFIG, _INDEX)}
    is_intact = all(FileRecord.from_bytes(data) == manifest.files[name] for name, data in files.items())
    if not is_intact or manifest.format > ARTIFACT_FORMAT or manifest.role != "model":
        return None
    shards = json.loads(files[_INDEX])["weight_map"]
    return ArtifactOutline(config=files[_CONFIG].decode(), shards=shards, size=manifest.size)
