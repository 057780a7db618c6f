"""The interface through which slow work reports its progress."""

from typing import Protocol


class Reporter(Protocol):
    """Either method may raise, which interrupts the work."""

    def report(self, text: str, fraction: float | None = None) -> None: ...

    def pause(self, seconds: float) -> None: ...
