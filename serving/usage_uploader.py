"""Copies an engine's usage records to S3, from the container of its pod that has the credentials."""

import logging
import os
import threading
import time
from pathlib import Path

from storage.store import open_store
from submission.errors import SlipwayError
from submission.usage import RECORD_NAME

log = logging.getLogger("serving")

_INTERVAL_SECONDS = 20
_MAX_RECORD_BYTES = 2**24


class UsageUploader:
    def __init__(self, folder: Path, uri: str) -> None:
        self._folder, self._uri, self._lock = folder, uri, threading.Lock()
        self._sent: dict[str, int] = {}
        self._problem = ""

    def run(self) -> None:
        while True:
            time.sleep(_INTERVAL_SECONDS)
            self.upload()

    def upload(self) -> None:
        with self._lock:
            for path in (each for each in self._folder.glob("*") if RECORD_NAME.fullmatch(each.name)):
                try:
                    if (changed := path.lstat().st_mtime_ns) != self._sent.get(path.name):
                        open_store(self._uri).put(path.name, _read(path))
                        self._sent[path.name] = changed
                except (SlipwayError, OSError) as error:
                    if str(error) != self._problem:
                        log.warning("The engine's usage is not reported. %s", error)
                    self._problem = str(error)


def _read(path: Path) -> bytes:
    """Follows no link, since the engine's container can write here and must not reach this one's files."""
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
        return file.read(_MAX_RECORD_BYTES)
