"""The record of where an engine's start has spent its time."""

import time
from collections.abc import Awaitable
from typing import TypeVar

from submission.assignment import EngineState, Phase

T = TypeVar("T")


class StartupRecord(EngineState):
    def add(self, name: str, started: float, ended: float) -> None:
        self.phases.append(Phase(name=name, started=started, seconds=round(ended - started, 2)))

    async def time(self, name: str, work: Awaitable[T]) -> T:
        started, result = time.time(), await work
        self.add(name, started, time.time())
        return result
