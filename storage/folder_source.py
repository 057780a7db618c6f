"""A checkpoint in a local folder, as a `Source`. Its commit is a digest of the files, independent of the path."""

import fcntl
import hashlib
import json
import os
import re
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path

from xxhash import xxh3_128

from storage import page_cache
from storage.cache import cache_folder
from storage.folder_store import FolderStore
from submission.errors import RefusedError, SlipwayError
from submission.sources import ADAPTER_CONFIG, UnavailableError, has_weights, is_adapter

# The files that can belong to a checkpoint. A README or a submission file does not change the commit.
_CHECKPOINT_FILE = re.compile(
    r".*\.(safetensors|bin|model|jinja|index\.json)|(generation_|tokenizer_)?config\.json|merges\.txt"
    r"|vocab\.(json|txt)|(tokenizer|special_tokens_map|added_tokens|chat_template)\.json"
)
_VERSIONED_FILE = re.compile(r"(config|tokenizer)\.[0-9.]+\.json")
# Files are hashed in parallel, in segments of this size.
_SEGMENT = 64 * 2**20
_BLOCK = 2**18
_MAX_NESTED_FILES = 1000
_EVICTION_BATCH_BYTES, _LARGEST_FOLIO_BYTES = 2**24, 2**21
# A file written within the file system's clock tick can change again and keep its times.
_SETTLED_SECONDS = 2


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def digest_cache() -> Path:
    return cache_folder() / "folders"


class FileReader:
    def __init__(self, path: Path, evict: bool = False) -> None:
        """Opens the file. With `evict`, the bytes that were read are dropped from the page cache."""
        self._path, self._should_evict = path, evict
        self._start = self._end = 0
        with _translate_errors(path):
            self._file = path.open("rb", buffering=0)

    def expect(self, end: int) -> None:
        """Does nothing, since the kernel reads ahead by itself."""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if offset != self._end or self._end - self._start >= _EVICTION_BATCH_BYTES:
            self._evict()
            self._start = offset
        self._end = offset + len(buffer)
        try:
            self._file.seek(offset)
            while buffer and (count := self._file.readinto(buffer)):
                buffer = buffer[count:]
        except OSError as error:
            raise SlipwayError(f"Cannot read {self._path}: {error.strerror}.") from None
        if buffer:
            raise RefusedError(f"{self._path} became shorter while it was read. Let the folder settle, and retry.")

    def close(self) -> None:
        self._evict()
        self._file.close()

    def _evict(self) -> None:
        if self._should_evict and not self._file.closed:
            # The kernel drops only whole folios (runs of pages), and one may begin before `_start`.
            start = self._start - self._start % _LARGEST_FOLIO_BYTES
            page_cache.evict(self._file.fileno(), start, self._end - start)


class FolderSource:
    def __init__(self, folder: str, revision: str = "main", stop: threading.Event | None = None) -> None:
        self.label, self._root, self._stop = folder, Path(folder), stop
        self.max_readers = cores()
        stats = self._list()
        self.files = {name: stat.st_size for name, stat in stats.items()}
        self._signatures = _file_signatures(stats)
        self._commit = ""
        if revision != "main" and not (len(revision) >= 7 and self._has_revision(revision)):
            raise UnavailableError(
                f"{folder} does not hold revision {revision}: its content is now {self.commit}. A folder has no "
                "other revisions, so restore its files, or deploy them as they are with --update-source."
            )

    @property
    def commit(self) -> str:
        self._commit = self._commit or self._cached_digest()
        return self._commit

    @property
    def is_cacheable(self) -> bool:
        newest = max((changed for *_, changed in self._signatures.values()), default=0) / 1e9
        size = sum(self.files[name] for name in self._signatures)
        return size >= _SEGMENT and time.time() - newest >= _SETTLED_SECONDS

    def open(self, name: str) -> FileReader:
        return FileReader(self._root / name, page_cache.is_too_large_to_cache(sum(self.files.values())))

    def nested_files(self) -> list[str]:
        paths = chain.from_iterable(self._root.glob(pattern) for pattern in ("*/*", "*/*/*", "*/*/*/*"))
        with _translate_errors(self._root):
            return [str(path.relative_to(self._root)) for path in islice(paths, _MAX_NESTED_FILES)]

    def quantized_from(self) -> str | None:
        return None

    def require_unchanged(self) -> None:
        if _file_signatures(self._list()) != self._signatures:
            raise UnavailableError(f"{self.label} changed while it was read. Let the folder settle, and retry.")

    def _has_revision(self, revision: str) -> bool:
        """Returns whether `revision` is a prefix of the digest, or of earlier releases' digest of fewer files."""
        if self.commit.startswith(revision):
            return True
        unread = [name for name in self._signatures if _VERSIONED_FILE.fullmatch(name)]
        unread += [ADAPTER_CONFIG] if ADAPTER_CONFIG in self._signatures and has_weights(self.files) else []
        return bool(unread) and self._digest(without=unread).startswith(revision)

    def _list(self) -> dict[str, os.stat_result]:
        with _translate_errors(self._root):
            return {path.name: path.stat() for path in sorted(self._root.iterdir()) if path.is_file()}

    def _cached_digest(self) -> str:
        if not self.is_cacheable:
            return self._digest()
        cache, key = FolderStore(digest_cache()), _json_digest(self._signatures)
        with _digest_lock(self._root):
            with suppress(SlipwayError):
                if re.fullmatch(rb"[0-9a-f]{40}", known := cache.get(key) or b""):
                    return known.decode()
            digest = self._digest()
            with suppress(SlipwayError):
                cache.put(key, digest.encode())
        return digest

    def _digest(self, without: Collection[str] = ()) -> str:
        names = [name for name in self._signatures if name not in without]
        segments = [(name, start) for name in names for start in range(0, self.files[name] or 1, _SEGMENT)]
        with ThreadPoolExecutor(self.max_readers) as pool:
            hashes = list(pool.map(lambda segment: self._hash_segment(*segment), segments))
        self.require_unchanged()
        return _json_digest([segments, hashes])

    def _hash_segment(self, name: str, start: int) -> str:
        if self._stop and self._stop.is_set():
            raise SlipwayError("Hashing the folder was stopped.")
        end = min(start + _SEGMENT, self.files[name])
        checksum, buffer, reader = xxh3_128(), memoryview(bytearray(_BLOCK)), self.open(name)
        with closing(reader):
            for offset in range(start, end, _BLOCK):
                block = buffer[: end - offset]
                reader.read_into(offset, block)
                checksum.update(block)
        return checksum.hexdigest()


@contextmanager
def digest_in_background(folders: Iterable[str]) -> Iterator[None]:
    """Caches the folders' digests in a thread while the block runs. Errors are left for preflight to report."""
    stop = threading.Event()

    def digest() -> None:
        for folder in folders:
            with suppress(SlipwayError):
                if (source := FolderSource(folder, stop=stop)).is_cacheable:
                    source.commit  # noqa: B018 (computes and caches the digest)

    threading.Thread(target=digest, daemon=True).start()
    try:
        yield
    finally:
        stop.set()


@contextmanager
def _digest_lock(folder: Path) -> Iterator[None]:
    """Makes a second process wait for the first one's digest. If the folder cannot be locked, both compute it."""
    with _translate_errors(folder):
        descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _file_signatures(stats: dict[str, os.stat_result]) -> dict[str, tuple[int, ...]]:
    """Returns values that change with any write to a checkpoint file, even one that restores its modification time."""
    return {
        name: (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for name, stat in stats.items()
        if _CHECKPOINT_FILE.fullmatch(name)
        or _VERSIONED_FILE.fullmatch(name)
        or (name == ADAPTER_CONFIG and is_adapter(stats))
    }


def _json_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:40]


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnavailableError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
