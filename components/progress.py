"""A side channel from the program and its providers to the `slipway` command that started the engine.

Pulumi relays only text, mixed with its own. If `SLIPWAY_PROGRESS` names a folder, progress and errors are also
appended there as JSON lines, and a file there asks slow work to stop. Under plain `pulumi` this does nothing.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from submission.errors import SlipwayError

PROGRESS_VARIABLE = "SLIPWAY_PROGRESS"
INTERRUPTED = "Interrupted."


class Message(BaseModel):
    # `again` asks for a second `up`, which can remove what this one had to keep.
    kind: Literal["progress", "done", "note", "warning", "plan", "error", "again"]
    stage: str = ""
    text: str = ""
    fraction: float | None = None
    # The `code` of an error.
    code: str = ""
    data: dict[str, Any] = {}


class ProgressPipe:
    """Both ends of the side channel: a file of messages, and a file whose existence asks for an interruption."""

    def __init__(self, folder: Path) -> None:
        self._messages = folder / "messages"
        self._interrupt = folder / "interrupt"
        self._offset = 0

    def send(self, message: Message) -> None:
        """Appends the message, or drops it if the write fails: Pulumi's own output still carries any error."""
        with suppress(OSError), self._messages.open("ab", buffering=0) as file:
            # The first line break ends a message that a full disk has cut short.
            file.write(b"\n" + message.model_dump_json().encode() + b"\n")

    def receive(self) -> Iterator[Message]:
        """Yields the messages that have been sent since the last call."""
        if self._messages.exists():
            with self._messages.open("rb") as file:
                file.seek(self._offset)
                for line in file:
                    if line.endswith(b"\n"):
                        self._offset += len(line)
                        try:
                            message = Message.model_validate_json(line)
                        except ValidationError:
                            continue
                        yield message

    def interrupt(self) -> None:
        with suppress(OSError):  # the caller asks again until the update has ended
            self._interrupt.touch()

    @property
    def interrupted(self) -> bool:
        return self._interrupt.exists()


def _open_pipe() -> ProgressPipe | None:
    folder = os.environ.get(PROGRESS_VARIABLE)
    return ProgressPipe(Path(folder)) if folder else None


def send(message: Message) -> None:
    if pipe := _open_pipe():
        pipe.send(message)


def send_error(error: SlipwayError, stage: str = "") -> None:
    send(Message(kind="error", stage=stage, text=str(error), code=error.code))


def stop_if_interrupted() -> None:
    if (pipe := _open_pipe()) and pipe.interrupted:
        raise SlipwayError(INTERRUPTED)
