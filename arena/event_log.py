"""One router replica's writer of one stream. Events go to a spool on disk at once, and from there to S3."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from pydantic_core import to_json

from arena.events import FORMAT, Stream, new_segment, segment_seconds
from arena.segments import Segment
from storage.store import Store
from submission.errors import SlipwayError

log = logging.getLogger(__name__)

# Each stream's spool holds this much, which is about a million votes.
MAX_SPOOL_BYTES = 2**28
_MAX_SEGMENT_BYTES = 2**26
_UPLOAD_INTERVAL_SECONDS, _RETRY_SECONDS, _COMPACTION_RETRY_SECONDS = 2, 0.5, 10


class EventLog:
    def __init__(self, stream: Stream, spool: Path, store: Callable[[], Store]) -> None:
        self._stream, self._folder, self._store = stream, spool / stream, store
        # Whatever an earlier process has left goes to S3 as Parquet, with no chunks before it.
        sizes = {path: path.stat().st_size for path in sorted(self._folder.glob("*.jsonl"))}
        self._segments = [Segment(stream, path, size, uploaded=size) for path, size in sizes.items()]
        self._open: Segment | None = None
        self._open_until = 0.0
        self._waiters: list[asyncio.Future[bool]] = []
        self._is_awaited, self._upload_lock = asyncio.Event(), asyncio.Lock()
        self.is_failing = False

    def append(self, event: Mapping[str, object], retention_seconds: int) -> Segment:
        """Writes the event to the spool, where it survives this process. Raises `SlipwayError` if it cannot."""
        line = to_json({"format": FORMAT, "time": round(time.time(), 3), **event}) + b"\n"
        if sum(segment.size for segment in self._segments) + len(line) > MAX_SPOOL_BYTES:
            raise SlipwayError("too many events are waiting for S3")
        self._close_if_due()
        segment = self._open or Segment(self._stream, self._folder / f"{new_segment(retention_seconds)}.jsonl")
        try:
            segment.append(line)
        except OSError as error:
            raise SlipwayError(f"the router cannot write to its disk ({error.strerror})") from None
        if self._open is None:
            self._segments.append(segment)
            self._open, self._open_until = segment, time.time() + segment_seconds(retention_seconds)
        return segment

    async def wait_for_upload(self, seconds: float) -> bool:
        """Returns whether all that has been appended is in S3 within this time. It does not wait during an outage."""
        if self.is_failing:
            return False
        waiter: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        self._is_awaited.set()
        with suppress(TimeoutError):
            return await asyncio.wait_for(waiter, seconds)
        self._fail(f"S3 has not answered for {seconds:g} s.")
        return False

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_compacting())
            while True:
                with suppress(TimeoutError):
                    await asyncio.wait_for(
                        self._is_awaited.wait(), _RETRY_SECONDS if self.is_failing else _UPLOAD_INTERVAL_SECONDS
                    )
                await self.upload()

    async def upload(self) -> None:
        """Sends all that has been appended so far, and tells those who wait for it."""
        async with self._upload_lock:
            self._is_awaited.clear()
            waiters, self._waiters = self._waiters, []
            unsent = [(each, each.size) for each in self._segments if each.uploaded < each.size]
            try:
                if unsent:
                    await asyncio.to_thread(self._send, unsent)
                if self.is_failing:
                    log.info("The %s reach S3 again.", self._stream)
                self.is_failing = False
            except (SlipwayError, OSError) as error:
                self._fail(str(error))
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(not self.is_failing)

    def _send(self, unsent: list[tuple[Segment, int]]) -> None:
        for segment, size in unsent:
            segment.upload(self._store(), size)

    def _fail(self, cause: str) -> None:
        if not self.is_failing:
            log.warning("The %s wait in the spool. %s", self._stream, cause)
        self.is_failing = True

    def _close_if_due(self) -> None:
        if self._open and (time.time() > self._open_until or self._open.size > _MAX_SEGMENT_BYTES):
            self._open = None

    async def _keep_compacting(self) -> None:
        while True:
            self._close_if_due()
            pause: float = _UPLOAD_INTERVAL_SECONDS
            for segment in [each for each in self._segments if each is not self._open and each.uploaded == each.size]:
                try:
                    await asyncio.to_thread(lambda each: each.compact(self._store()), segment)
                    self._segments.remove(segment)
                except (SlipwayError, OSError) as error:
                    log.warning("A segment of the %s stays in the spool. %s", self._stream, error)
                    pause = _COMPACTION_RETRY_SECONDS
            await asyncio.sleep(pause)
