"""The local copy of an artifact (a built model), downloaded from S3 if necessary and verified by checksum."""

import fcntl
import logging
import os
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from serving.artifacts.shard_downloader import PARALLEL_FILES, ShardDownloader
from storage.manifest import MANIFEST, FileRecord, Manifest, parse_manifest, verify_file
from storage.store import Store, open_store
from submission.errors import RefusedError, SlipwayError, refuse_if_any
from submission.plan import ARTIFACT_FORMAT
from submission.spec import Role

log = logging.getLogger(__name__)


def cache_folder(cache: Path, uri: str) -> Path:
    name = uri.rstrip("/").rpartition("/")[2]
    if name in ("", ".", ".."):
        raise RefusedError(f"{uri} is not the address of an artifact.")
    return cache / name


def fetch_artifact_by_shard(source: str, role: Role, cache: Path, downloader: ShardDownloader) -> Path:
    """Works like `fetch_artifact` for an s3:// artifact, but hands each shard to `downloader` as it arrives."""
    store, folder = open_store(source), downloader.folder

    def fetch(name: str, record: FileRecord) -> bool:
        outline = downloader.outline.result()
        assert outline
        with _explain_cache_errors(source, folder), _locked(folder, fcntl.LOCK_SH):
            _mark_as_cache(folder, outline.shards.values())
            return not _fetch_file(store, folder, name, record)

    downloader.download_shards(store, fetch)
    fetch_artifact(source, role, cache, downloader.verified)
    downloader.finish(_read_manifest(store, role))
    return folder


def fetch_artifact(source: str, role: Role, cache: Path, verified: Mapping[str, FileRecord] | None = None) -> Path:
    """Returns the verified folder of an artifact, copying one in S3 to `cache`. A local folder is never written to."""
    store = open_store(source)
    manifest = _read_manifest(store, role)
    if not source.startswith("s3://"):
        folder = Path(source)
        # KServe's downloader skips empty objects.
        expected = {name: record for name, record in manifest.files.items() if record.size or (folder / name).exists()}
        with ThreadPoolExecutor(PARALLEL_FILES) as pool:
            damage = list(pool.map(lambda item: _find_damage(folder, *item), expected.items()))
    else:
        folder = cache_folder(cache, source)
        with _explain_cache_errors(source, folder), _locked(folder):
            damage = _synchronize(store, manifest, folder, verified or {})
    if problems := [problem for problem in damage if problem]:
        raise RefusedError(f"The artifact {store.uri} is damaged: {'; '.join(problems[:5])}. Build it again.")
    return folder


def verify_adapter(folder: Path) -> str:
    """Checks a local copy of an unmerged LoRA's artifact, and returns its build digest."""
    manifest = _read_manifest(open_store(str(folder)), "model", unmerged=True)
    if problems := [problem for item in manifest.files.items() if (problem := _find_damage(folder, *item))]:
        raise RefusedError(f"The artifact {folder} is damaged: {'; '.join(problems)}. Build it again.")
    return manifest.digest


def _read_manifest(store: Store, role: Role, unmerged: bool = False) -> Manifest:
    data = store.get(MANIFEST)
    if data is None:
        raise RefusedError(f"{store.uri} has no {MANIFEST}, so its build is unfinished. Run `python -m quantize`.")
    if not (manifest := parse_manifest(data)):
        raise RefusedError(f"The artifact {store.uri} is damaged: {MANIFEST} is unreadable. Build it again.")
    problems = []
    if manifest.format > ARTIFACT_FORMAT:
        problems.append(f"has format {manifest.format}, and this predictor reads up to {ARTIFACT_FORMAT}: upgrade it")
    if manifest.role != role:
        problems.append(f"was built with --role {manifest.role}, but was given as --{role}")
    if manifest.unmerged != unmerged:
        problems.append("is a LoRA alone, which needs --adapter" if manifest.unmerged else "is not an unmerged LoRA")
    refuse_if_any(f"The artifact {store.uri}", problems)
    return manifest


@contextmanager
def _explain_cache_errors(source: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SlipwayError(f"Cannot keep {source} in {folder}: {error.strerror}. Check --cache.") from None


@contextmanager
def _locked(folder: Path, lock_mode: int = fcntl.LOCK_EX) -> Iterator[None]:
    """Locks the folder itself, so that deleting it leaves no lock file behind."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, lock_mode)
        yield
    finally:
        os.close(descriptor)


def _mark_as_cache(folder: Path, names: Collection[str]) -> None:
    """Marks the folder as a cache, complete or not, with an empty manifest. Refuses a folder that has other files."""
    if (folder / MANIFEST).exists():
        return
    if others := [path for path in folder.iterdir() if path.name not in (*names, MANIFEST)]:
        raise RefusedError(f"{folder} holds {others[0].name}, so it is not a cache. Choose another --cache.")
    (folder / MANIFEST).touch()


def _synchronize(
    store: Store, manifest: Manifest, folder: Path, verified: Mapping[str, FileRecord]
) -> list[str | None]:
    """Deletes stray files and downloads missing or damaged ones. Returns the damage that remains in each, or None."""
    _mark_as_cache(folder, manifest.files)
    (folder / MANIFEST).write_text(manifest.model_dump_json())
    for path in folder.iterdir():
        if path.name not in (*manifest.files, MANIFEST) and path.is_file():
            path.unlink()
    unverified = [(name, record) for name, record in manifest.files.items() if verified.get(name) != record]
    unverified.sort(key=lambda item: -item[1].size)
    with ThreadPoolExecutor(PARALLEL_FILES) as pool:
        return list(pool.map(lambda item: _fetch_file(store, folder, *item), unverified))


def _fetch_file(store: Store, folder: Path, name: str, record: FileRecord) -> str | None:
    path = folder / name
    if not (problem := _find_damage(folder, name, record)):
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
    return None if checksum == record.xxh128 else _find_damage(folder, name, record)


def _find_damage(folder: Path, name: str, record: FileRecord) -> str | None:
    try:
        return verify_file(folder / name, record)
    except OSError as error:
        raise SlipwayError(f"Cannot read {folder / name}: {error.strerror}.") from None
