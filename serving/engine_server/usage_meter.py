"""Counts each submission's real requests and tokens, and divides the replica's time among the submissions.

A minute goes to those that had real requests in it, in proportion to their tokens. An idle minute is divided equally
among all that are deployed, which an engine knows since each predictor asks for its status every second.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from storage.folder_store import FolderStore
from submission.errors import SlipwayError
from submission.usage import HourlyUse, UsageRecord, UsageSettings, day_of

log = logging.getLogger(__name__)

_TICK_SECONDS, _IDLE_WRITE_SECONDS = 0.2, 10
# Writing the record of a day with many submissions gets this part of the time at most.
_MAX_TIME_SHARE = 0.005
# The time of an engine's start goes to its first submissions, unless none has come after this long.
_MAX_START_SECONDS = 3600

_Hours = dict[tuple[int, str, str], HourlyUse]


@dataclass
class _Use:
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class UsageMeter:
    def __init__(self, settings: UsageSettings | None, clock: Callable[[], float] = time.time) -> None:
        self._settings, self._clock, self._name = settings, clock, secrets.token_hex(8)
        self._engine, self._is_starting, self._has_news = "", True, False
        self._hours: _Hours = {}
        # The minute that is being counted, its submissions, and the time since which nothing has been divided.
        self._minute, self._uses, self._since = int(clock() // 60), dict[str, _Use](), clock()

    def assign(self, engine: str | None) -> None:
        self._advance()
        if self._engine or not self._is_starting:
            self._settle(self._clock())
        self._engine, self._is_starting = engine or "", bool(engine)

    def note_caller(self, caller: str) -> _Use:
        """`caller` is a submission's id and its owner id."""
        self._advance()
        self._has_news |= (name := caller.partition(".")[0]) not in self._uses
        return self._uses.setdefault(name, _Use())

    def count(self, caller: str, requests: int, prompt_tokens: int, completion_tokens: int) -> None:
        use, self._has_news = self.note_caller(caller), True
        use.requests += requests
        use.prompt_tokens += prompt_tokens
        use.completion_tokens += completion_tokens

    def records(self) -> dict[str, UsageRecord]:
        """Returns the record of each day so far by its name, as if the current minute ended now."""
        assert self._settings
        self._advance()
        hours = self._hours | self._divided(self._clock())
        days: dict[str, list[HourlyUse]] = {}
        for each in hours.values():
            days.setdefault(f"{day_of(each.hour)}.{self._name}.json", []).append(each)
        hardware = self._settings.model_dump(exclude={"folder"})
        return {name: UsageRecord(hours=own, **hardware) for name, own in days.items()}

    async def run(self) -> None:
        """Writes the records soon after each change, and a last time when it is cancelled."""
        last_write = 0.0
        try:
            while self._settings:
                await asyncio.sleep(_TICK_SECONDS)
                if self._has_news or time.monotonic() - last_write > _IDLE_WRITE_SECONDS:
                    started, last_write = time.thread_time(), time.monotonic()
                    self._write()
                    await asyncio.sleep((time.thread_time() - started) / _MAX_TIME_SHARE)
        finally:
            self._write()

    def _write(self) -> None:
        if not self._settings:
            return
        self._has_news, today = False, day_of(self._minute * 60)
        try:
            for name, record in self.records().items():
                FolderStore(Path(self._settings.folder)).put(name, record.model_dump_json().encode())
        except SlipwayError as error:
            log.debug("The usage is not written yet. %s", error)
        else:
            self._hours = {key: each for key, each in self._hours.items() if day_of(each.hour) >= today}

    def _advance(self) -> None:
        now = self._clock()
        if (minute := int(now // 60)) > self._minute:
            if self._uses or not self._is_starting or now - self._since > _MAX_START_SECONDS:
                self._settle(minute * 60)
            self._minute = minute

    def _settle(self, until: float) -> None:
        self._hours |= self._divided(until)
        self._uses, self._since, self._is_starting = {}, until, False

    def _divided(self, until: float) -> _Hours:
        """Returns the hours that change if the time up to `until` is divided."""
        uses, (hour, minute), changed = self._uses or {"": _Use()}, divmod(self._minute, 60), {}
        tokens, seconds = sum(use.tokens for use in uses.values()), max(0, until - self._since)
        for name, use in uses.items():
            key = hour * 3600, self._engine, name
            earlier = self._hours.get(key) or HourlyUse(hour=key[0], engine=self._engine, submission_id=name)
            sums = {field: getattr(earlier, field) + count for field, count in vars(use).items()}
            sums["seconds"] = earlier.seconds + seconds * (use.tokens / tokens if tokens else 1 / len(uses))
            sums["deployed_minutes"] = earlier.deployed_minutes | 1 << minute
            sums["busy_minutes"] = earlier.busy_minutes | bool(use.tokens) << minute
            changed[key] = earlier.model_copy(update=sums)
        return changed
