"""Whom a wait tells what it is waiting for."""

from typing import Protocol


class Reporter(Protocol):
    """Either call may raise, which ends the wait."""

    def say(self, text: str, fraction: float | None = None) -> None: ...

    def pause(self, seconds: float) -> None: ...
