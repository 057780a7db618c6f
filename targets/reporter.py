"""The interface through which slow work reports its progress."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol


class Reporter(Protocol):
    """Either method may raise, which interrupts the work."""

    def report(self, text: str, fraction: float | None = None) -> None: ...

    def pause(self, seconds: float) -> None: ...


@dataclass(frozen=True)
class PlainReporter:
    """A reporter that never interrupts the work."""

    log: Callable[[str], None]

    def report(self, text: str, fraction: float | None = None) -> None:
        self.log(text)

    def pause(self, seconds: float) -> None:
        time.sleep(seconds)


SILENT = PlainReporter(lambda _: None)
