"""An artifact that is fetched, verified and loaded shard by shard, if need be while its build still runs."""

import json
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from storage import page_cache
from storage.manifest import CLAIM, MANIFEST, WORK, Claim, FileRecord, Manifest, Outline, parse_manifest
from storage.store import Store
from submission.errors import RefusedError, SlipwayError
from submission.plan import ARTIFACT_FORMAT

Key = TypeVar("Key")

_CONFIG, _INDEX = "config.json", "model.safetensors.index.json"
_POLL_SECONDS = 0.2
_PARALLEL_FILES = 8
# Whatever goes wrong early is met again, and explained, when the finished artifact is checked.
_LEFT_FOR_LATER = (SlipwayError, ValueError, LookupError, TypeError)


class Following:
    """What has arrived in a cache folder. One thread follows the store, and others wait for shards."""

    def __init__(self, folder: Path, waits: bool = False, is_near: bool = False) -> None:
        """`waits` for an artifact that is not finished. A store that `is_near` is as quick to read as the cache."""
        self.folder, self._waits, self._is_near = folder, waits, is_near
        # None if nothing can be loaded before everything is there.
        self.outline: Future[Outline | None] = Future()
        self.verified: dict[str, FileRecord] = {}
        self._change = threading.Condition()

    def follow(self, store: Store, fetch: Callable[[str, FileRecord], bool]) -> None:
        """Returns once the build is finished, and each shard has been tried."""
        begun: set[str] = set()

        def take(name: str, manifest: Manifest | None) -> None:
            with suppress(*_LEFT_FOR_LATER):
                record = manifest.files[name] if manifest else _receipt(store, name)
                if fetch(name, record):
                    self._arrived({name: record})

        with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
            while (data := store.get(MANIFEST)) or self._waits:
                manifest = parse_manifest(data) if data else None
                notes = set() if data else {entry.key for entry in store.entries(WORK)}
                if not self.outline.done() and (manifest or CLAIM in notes):
                    with suppress(*_LEFT_FOR_LATER):
                        self.outline.set_result(_outline(store, manifest))
                for name in self._shards():
                    if name not in begun and (manifest or f"{WORK}{name}.json" in notes):
                        begun.add(name)
                        pool.submit(take, name, manifest)
                if data:
                    break
                time.sleep(_POLL_SECONDS)

    def give_no_outline(self) -> None:
        if not self.outline.done():
            self.outline.set_result(None)

    def finish(self, manifest: Manifest) -> None:
        """All its files have been verified. What was loaded early must be what the manifest names."""
        outline = self.outline.result()
        used = self.verified | ({_CONFIG: FileRecord.of(outline.config.encode())} if outline else {})
        if any(manifest.files.get(name) != record for name, record in used.items()):
            raise RefusedError("The artifact changed while it was being loaded. Run `up` again.")
        self._arrived(manifest.files)

    def as_they_arrive(self, needs: Mapping[Key, Collection[str]]) -> Iterator[Key]:
        """Each key, once all the files that it needs are there."""
        left = dict(needs)

        def ready() -> list[Key]:
            return [key for key, names in left.items() if all(name in self.verified for name in names)]

        while left:
            with self._change:
                keys = self._change.wait_for(ready)
            for key in keys:
                del left[key]
                yield key

    def release(self, name: str) -> None:
        """A loaded shard of a large model is not kept beside a near store: most of it need never reach the disk."""
        outline = self.outline.result()
        if self._is_near and outline and page_cache.crowds_memory(outline.size):
            (self.folder / name).unlink(missing_ok=True)

    def _shards(self) -> list[str]:
        outline = self.outline.result() if self.outline.done() else None
        return sorted(set(outline.shards.values())) if outline else []

    def _arrived(self, files: Mapping[str, FileRecord]) -> None:
        with self._change:
            self.verified |= files
            self._change.notify_all()


def _receipt(store: Store, name: str) -> FileRecord:
    return FileRecord(**json.loads(store.get(f"{WORK}{name}.json") or b"")["written"]["record"])


def _outline(store: Store, manifest: Manifest | None) -> Outline | None:
    if manifest is None:
        return Claim.model_validate_json(store.get(CLAIM) or b"").outline
    config, index = (store.get(name) or b"" for name in (_CONFIG, _INDEX))
    is_sound = (FileRecord.of(config), FileRecord.of(index)) == (manifest.files[_CONFIG], manifest.files[_INDEX])
    if not is_sound or manifest.format > ARTIFACT_FORMAT or manifest.role != "model":
        return None
    return Outline(config=config.decode(), shards=json.loads(index)["weight_map"], size=manifest.size)
