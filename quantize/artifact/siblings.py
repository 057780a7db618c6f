"""Copies a sibling, which is the same artifact in another stack's S3 prefix, so that nothing is downloaded again."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from quantize.artifact.destination import BuildIdentity, Destination
from quantize.artifact.shard_writer import WrittenFile
from quantize.progress import Progress
from quantize.thread_pool import run_jobs
from storage.manifest import MANIFEST, Manifest
from storage.s3 import S3Store
from submission.errors import RefusedError, SlipwayError

_JOURNAL_FOLDER = "_history"
_SEARCH_THREADS = 16
_COPY_THREADS = 8


def copy_sibling(destination: Destination, progress: Progress) -> tuple[str, Manifest] | None:
    """Returns the URI and manifest of the copied sibling, or None if none is intact. A partial copy is kept."""
    if not isinstance(store := destination.store, S3Store):
        return None
    for sibling in _candidates(store):
        try:
            origin = Destination(sibling, destination.identity)
            if origin.manifest and origin.finished:
                _copy(sibling, origin, origin.manifest, store, progress)
                return sibling.uri, origin.manifest
        except RefusedError:
            raise
        except SlipwayError:
            continue
    return None


def _candidates(store: S3Store) -> Iterator[S3Store]:
    """Returns each other `<bucket>/*/<the store's last segment>/` that has a manifest."""
    segment = store.prefix.rstrip("/").rpartition("/")[2]
    stacks: list[str] = []
    with suppress(SlipwayError):
        stacks = store.with_prefix("").folders() if segment else []
    others = [store.with_prefix(f"{stack}/{segment}") for stack in stacks if stack != _JOURNAL_FOLDER]
    others = [other for other in others if other.uri != store.uri]
    with ThreadPoolExecutor(_SEARCH_THREADS) as pool:
        found = list(pool.map(_has_manifest, others))
    return (other for other, finished in zip(others, found, strict=True) if finished)


def _has_manifest(store: S3Store) -> bool:
    with suppress(SlipwayError):
        return store.entry(MANIFEST) is not None
    return False


def _copy(sibling: S3Store, origin: Destination, manifest: Manifest, store: S3Store, progress: Progress) -> None:
    destination = Destination(store, BuildIdentity.from_manifest(manifest))
    kept = destination.begin(list(manifest.files))
    progress.start(manifest.size, sum(written.record.size for written in kept.values()))

    def copy(name: str) -> None:
        store.copy(sibling, origin.entries[name])
        destination.write_receipt(name, WrittenFile(record=manifest.files[name], worst_error=manifest.worst_error))
        progress.advance(manifest.files[name].size)

    jobs = [partial(copy, name) for name in manifest.files if name not in kept]
    run_jobs(jobs, _COPY_THREADS, progress, threading.Event())
    destination.finish(manifest)
