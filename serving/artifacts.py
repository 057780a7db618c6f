"""An artifact on this machine's disk, checked against its manifest."""

import fcntl
import logging
import os
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from serving.following import Following
from storage.manifest import MANIFEST, FileRecord, Manifest, parse_manifest, verify_file
from storage.store import Store, open_store
from submission.errors import RefusedError, SlipwayError, refuse
from submission.plan import ARTIFACT_FORMAT
from submission.spec import Role

log = logging.getLogger(__name__)

_PARALLEL_FILES = 8


def cache_folder(cache: Path, uri: str) -> Path:
    name = uri.rstrip("/").rpartition("/")[2]
    if name in ("", ".", ".."):
        raise RefusedError(f"{uri} is not the address of an artifact.")
    return cache / name


def obtain_as_built(source: str, role: Role, cache: Path, following: Following) -> Path:
    """As `obtain`, of an s3:// artifact whose shards are wanted as they arrive."""
    store, folder = open_store(source), following.folder

    def fetch(name: str, record: FileRecord) -> bool:
        outline = following.outline.result()
        assert outline
        with _using(source, folder), _locked(folder, fcntl.LOCK_SH):
            _mark(folder, outline.shards.values())
            return not _fetch(store, folder, name, record)

    try:
        following.follow(store, fetch)
    finally:
        following.give_no_outline()
    obtain(source, role, cache, following.verified)
    following.finish(_manifest(store, role))
    return folder


def obtain(source: str, role: Role, cache: Path, verified: Mapping[str, FileRecord] | None = None) -> Path:
    """A folder is used in place and never written to. An s3:// artifact is copied into `cache`."""
    store = open_store(source)
    manifest = _manifest(store, role)
    if not source.startswith("s3://"):
        folder = Path(source)
        # KServe's downloader skips empty objects.
        expected = [
            (name, record) for name, record in manifest.files.items() if record.size or (folder / name).exists()
        ]
        with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
            damage = list(pool.map(lambda item: _damage(folder, *item), expected))
    else:
        folder = cache_folder(cache, source)
        with _using(source, folder), _locked(folder):
            damage = _synchronize(store, manifest, folder, verified or {})
    if problems := [problem for problem in damage if problem]:
        raise RefusedError(f"The artifact {store.uri} is damaged: {'; '.join(problems[:5])}. Build it again.")
    return folder


def _manifest(store: Store, role: Role) -> Manifest:
    data = store.get(MANIFEST)
    if data is None:
        raise RefusedError(f"{store.uri} has no {MANIFEST}, so it is no finished artifact. Run `python -m quantize`.")
    if not (manifest := parse_manifest(data)):
        raise RefusedError(f"The artifact {store.uri} is damaged: {MANIFEST} is unreadable. Build it again.")
    problems = []
    if manifest.format > ARTIFACT_FORMAT:
        problems.append(f"has format {manifest.format}, and this predictor reads up to {ARTIFACT_FORMAT}: upgrade it")
    if manifest.role != role:
        problems.append(f"was built with --role {manifest.role}, but was given as --{role}")
    refuse(f"The artifact {store.uri}", problems)
    return manifest


@contextmanager
def _using(source: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SlipwayError(f"Cannot keep {source} in {folder}: {error.strerror}. Check --cache.") from None


@contextmanager
def _locked(folder: Path, kind: int = fcntl.LOCK_EX) -> Iterator[None]:
    """The lock is on the folder itself, so that removing the folder leaves nothing behind."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, kind)
        yield
    finally:
        os.close(descriptor)


def _mark(folder: Path, names: Collection[str]) -> None:
    """A manifest marks the folder as a copy. Whether it is whole is decided by the checksums, at every start."""
    if (folder / MANIFEST).exists():
        return
    if others := [path for path in folder.iterdir() if path.name not in (*names, MANIFEST)]:
        raise RefusedError(f"{folder} holds {others[0].name}, and is no cached artifact. Choose another --cache.")
    (folder / MANIFEST).touch()


def _synchronize(
    store: Store, manifest: Manifest, folder: Path, verified: Mapping[str, FileRecord]
) -> list[str | None]:
    """Fetches what is absent or damaged. Returns what is damaged in the store itself."""
    _mark(folder, manifest.files)
    (folder / MANIFEST).write_text(manifest.model_dump_json())
    for path in folder.iterdir():
        if path.name not in (*manifest.files, MANIFEST) and path.is_file():
            path.unlink()
    wanted = [(name, record) for name, record in manifest.files.items() if verified.get(name) != record]
    wanted.sort(key=lambda item: -item[1].size)
    with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
        return list(pool.map(lambda item: _fetch(store, folder, *item), wanted))


def _fetch(store: Store, folder: Path, name: str, record: FileRecord) -> str | None:
    path = folder / name
    if not (problem := _damage(folder, name, record)):
        return None
    if path.exists():
        log.warning("In the cache, %s. Fetching it again.", problem)
    try:
        checksum = store.download(name, path)
    except SlipwayError:
        if store.entry(name):
            raise
        path.unlink(missing_ok=True)
        checksum = None
    return None if checksum == record.xxh128 else _damage(folder, name, record)


def _damage(folder: Path, name: str, record: FileRecord) -> str | None:
    try:
        return verify_file(folder / name, record)
    except OSError as error:
        raise SlipwayError(f"Cannot read {folder / name}: {error.strerror}.") from None
