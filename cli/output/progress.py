"""Progress on standard error: a bar for each stage on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Column

from cli.output.console import escape_controls, log
from components.progress import Message

_SECONDS_BETWEEN_LINES = 3.0


class LineDisplay:
    def __init__(self) -> None:
        self._last_lines: dict[str, tuple[str, float]] = {}

    def show(self, label: str, message: Message) -> None:
        stage = f"{label}{message.stage}"
        if message.kind == "progress":
            text, shown_at = self._last_lines.get(stage, ("", 0.0))
            is_due = message.fraction in (None, 1) or time.monotonic() - shown_at > _SECONDS_BETWEEN_LINES
            if message.text != text and is_due:
                self._last_lines[stage] = (message.text, time.monotonic())
                log(f"{stage}: {message.text}")
        elif message.kind == "done":
            log(f"{stage}: done in {message.text}")
        elif message.kind in ("note", "warning"):
            log(f"{label}{message.kind}: {message.text}")


class BarDisplay:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._tasks: dict[str, TaskID] = {}

    def show(self, label: str, message: Message) -> None:
        stage, text = f"{label}{message.stage}", escape_controls(message.text)
        if message.kind == "progress":
            if stage not in self._tasks:
                self._tasks[stage] = self._progress.add_task(stage, total=None, text="")
            # It stops at 99%, since Rich stops the spinner and the clock of a full bar.
            completion = {} if message.fraction is None else {"total": 100, "completed": 99 * message.fraction}
            self._progress.update(self._tasks[stage], text=text.partition("\n")[0], **completion)  # type: ignore[arg-type]
        elif message.kind in ("done", "error"):
            if stage in self._tasks:
                self._progress.remove_task(self._tasks.pop(stage))
            if message.stage:
                done = message.kind == "done"
                self._print(f"✓ {stage} ({text})" if done else f"✗ {stage}", "green" if done else "red")
        elif message.kind in ("note", "warning"):
            self._print(f"{label}{message.kind}: {text}", "yellow" if message.kind == "warning" else "dim")

    def _print(self, text: str, style: str) -> None:
        self._progress.console.print(text, style=style, markup=False, highlight=False, emoji=False)


@contextmanager
def open_display() -> Iterator[LineDisplay | BarDisplay]:
    """Yields a display. Its `show` takes a label, which names the submission if there are several, and a message."""
    console = Console(stderr=True)
    if not sys.stderr.isatty() or console.is_dumb_terminal:
        yield LineDisplay()
        return
    columns = (
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        TimeElapsedColumn(),
        TextColumn("{task.fields[text]}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
    )
    with Progress(*columns, console=console, transient=True, expand=True, refresh_per_second=5) as progress:
        yield BarDisplay(progress)


@contextmanager
def sequential_progress() -> Iterator[Callable[[str, str, float], None]]:
    """Yields a callback for stages that run one after another. It takes the stage, a text and the fraction done."""
    current, started = "", 0.0

    def finish() -> None:
        if current:
            display.show("", Message(kind="done", stage=current, text=f"{time.monotonic() - started:.1f} s"))

    def show(stage: str, text: str, fraction: float) -> None:
        nonlocal current, started
        if stage != current:
            finish()
            current, started = stage, time.monotonic()
        display.show("", Message(kind="progress", stage=stage, text=text, fraction=fraction))

    with open_display() as display:
        yield show
        finish()
