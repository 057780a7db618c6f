"""A folder as a source. Its commit is a digest of the checkpoint's files, wherever they lie."""

import fcntl
import hashlib
import json
import os
import re
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path

from xxhash import xxh3_128

from storage import page_cache
from storage.folder import FolderStore
from submission.errors import RefusedError, SlipwayError
from submission.sources import ADAPTER_CONFIG, UnavailableError, has_weights, is_adapter

# What can be part of a checkpoint. A README or a submission file beside it does not change its commit.
_CHECKPOINT_FILE = re.compile(
    r".*\.(safetensors|bin|model|jinja|index\.json)|(generation_|tokenizer_)?config\.json|merges\.txt"
    r"|vocab\.(json|txt)|(tokenizer|special_tokens_map|added_tokens|chat_template)\.json"
)
_VERSIONED_FILE = re.compile(r"(config|tokenizer)\.[0-9.]+\.json")
_SEGMENT = 64 * 2**20
_BLOCK = 2**18
_MOST_NESTED_FILES = 1000
_FORGOTTEN_AT_ONCE, _LARGEST_FOLIO = 2**24, 2**21
# A file written within the file system's clock tick can change again and keep its times.
_SETTLED_SECONDS = 2


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def digest_cache() -> Path:
    from platformdirs import user_cache_path

    return user_cache_path("slipway") / "folders"


class FileReader:
    def __init__(self, path: Path, forgetting: bool = False) -> None:
        """With `forgetting`, what was read leaves the page cache."""
        self._path, self._forgetting = path, forgetting
        self._start = self._end = 0
        with _explained(path):
            self._file = path.open("rb", buffering=0)

    def expect(self, end: int) -> None:
        """The kernel reads ahead by itself."""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if offset != self._end or self._end - self._start >= _FORGOTTEN_AT_ONCE:
            self._forget()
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
        self._forget()
        self._file.close()

    def _forget(self) -> None:
        if self._forgetting and not self._file.closed:
            # The kernel drops only whole folios, and one may lie across the start.
            start = self._start - self._start % _LARGEST_FOLIO
            page_cache.forget(self._file.fileno(), start, self._end - start)


class FolderSource:
    def __init__(self, folder: str, revision: str = "main", stop: threading.Event | None = None) -> None:
        self.label, self._stop = folder, stop
        self._root = Path(folder)
        stats = self._list()
        self.files = {name: stat.st_size for name, stat in stats.items()}
        self._state = _state(stats)
        self._commit = ""
        if revision != "main" and not (len(revision) >= 7 and self._holds(revision)):
            raise UnavailableError(
                f"{folder} does not hold revision {revision}: its content is now {self.commit}. A folder has no "
                "other revisions, so restore its files, or deploy them as they are with --update-source."
            )

    @property
    def commit(self) -> str:
        self._commit = self._commit or self._remembered_digest()
        return self._commit

    @property
    def is_worth_remembering(self) -> bool:
        newest = max((changed for *_, changed in self._state.values()), default=0) / 1e9
        return sum(self.files[name] for name in self._state) >= _SEGMENT and time.time() - newest >= _SETTLED_SECONDS

    @property
    def streams(self) -> int:
        return cores()

    def open(self, name: str) -> FileReader:
        return FileReader(self._root / name, page_cache.crowds_memory(sum(self.files.values())))

    def nested_files(self) -> list[str]:
        paths = chain.from_iterable(self._root.glob(pattern) for pattern in ("*/*", "*/*/*", "*/*/*/*"))
        with _explained(self._root):
            return [str(path.relative_to(self._root)) for path in islice(paths, _MOST_NESTED_FILES)]

    def quantized_from(self) -> str | None:
        """A folder has no model card that the Hub has read."""
        return None

    def confirm(self) -> None:
        if _state(self._list()) != self._state:
            raise UnavailableError(f"{self.label} changed while it was read. Let the folder settle, and retry.")

    def _holds(self, revision: str) -> bool:
        """Stacks of earlier releases pin a digest that leaves out the files which those releases did not read."""
        if self.commit.startswith(revision):
            return True
        unread = [name for name in self._state if _VERSIONED_FILE.fullmatch(name)]
        unread += [ADAPTER_CONFIG] if ADAPTER_CONFIG in self._state and has_weights(self.files) else []
        return bool(unread) and self._digest(without=unread).startswith(revision)

    def _list(self) -> dict[str, os.stat_result]:
        with _explained(self._root):
            return {path.name: path.stat() for path in sorted(self._root.iterdir()) if path.is_file()}

    def _remembered_digest(self) -> str:
        if not self.is_worth_remembering:
            return self._digest()
        cache, key = FolderStore(digest_cache()), _sha(self._state)
        with _in_turns(self._root):
            with suppress(SlipwayError):
                if re.fullmatch(rb"[0-9a-f]{40}", known := cache.get(key) or b""):
                    return known.decode()
            digest = self._digest()
            with suppress(SlipwayError):
                cache.put(key, digest.encode())
        return digest

    def _digest(self, without: Collection[str] = ()) -> str:
        names = [name for name in self._state if name not in without]
        segments = [(name, start) for name in names for start in range(0, self.files[name] or 1, _SEGMENT)]
        with ThreadPoolExecutor(self.streams) as pool:
            hashes = list(pool.map(lambda segment: self._hash(*segment), segments))
        self.confirm()
        return _sha([segments, hashes])

    def _hash(self, name: str, start: int) -> str:
        if self._stop and self._stop.is_set():
            raise SlipwayError("The digest was stopped.")
        end = min(start + _SEGMENT, self.files[name])
        checksum, buffer, reader = xxh3_128(), memoryview(bytearray(_BLOCK)), self.open(name)
        try:
            for offset in range(start, end, _BLOCK):
                block = buffer[: end - offset]
                reader.read_into(offset, block)
                checksum.update(block)
        finally:
            reader.close()
        return checksum.hexdigest()


@contextmanager
def digesting(folders: Iterable[str]) -> Iterator[None]:
    """Meanwhile, it works out in the background what preflight will need, and will explain if that fails."""
    stop = threading.Event()

    def digest() -> None:
        for folder in folders:
            with suppress(SlipwayError):
                if (source := FolderSource(folder, stop=stop)).is_worth_remembering:
                    source.commit  # noqa: B018

    threading.Thread(target=digest, daemon=True).start()
    try:
        yield
    finally:
        stop.set()


@contextmanager
def _in_turns(folder: Path) -> Iterator[None]:
    """Whoever comes second waits for the first one's digest. Where folders cannot be locked, both read."""
    with _explained(folder):
        descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _state(stats: dict[str, os.stat_result]) -> dict[str, tuple[int, ...]]:
    """Differs after any write to a checkpoint file, even one that restores its modification time."""
    return {
        name: (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for name, stat in stats.items()
        if _CHECKPOINT_FILE.fullmatch(name)
        or _VERSIONED_FILE.fullmatch(name)
        or (name == ADAPTER_CONFIG and is_adapter(stats))
    }


def _sha(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:40]


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnavailableError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
