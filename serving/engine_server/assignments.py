"""The file that tells a server what to serve. It is replaced when the server becomes a spare, or is taken over."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from submission.assignment import Assignment
from submission.errors import RefusedError

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class AssignmentFile:
    path: Path

    def read(self) -> Assignment:
        try:
            return Assignment.model_validate_json(self.path.read_bytes())
        except OSError as error:
            raise RefusedError(f"Cannot read the assignment {self.path}: {error.strerror}.") from None
        except ValidationError:  # its message would quote the token
            raise RefusedError(f"{self.path} is not an assignment that this release can read.") from None

    async def next_after(self, current: Assignment) -> Assignment:
        while True:
            with suppress(RefusedError):  # the server goes on with the assignment that it has
                if (found := self.read()) != current:
                    return found
            await asyncio.sleep(_POLL_SECONDS)
