"""The channel file's `arena` section."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from submission.ages import Age, parse_duration
from submission.base_model import FrozenModel, Integer, Number
from submission.names import matches_pattern

MAX_ENTRANTS = 1000
# A lifecycle rule of the bucket removes whatever is older.
MAX_RETENTION_DAYS = 90

_MIN_RETENTION_SECONDS = 60


def _validate_pattern(pattern: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_*?!\[\]-]{1,200}", pattern.strip()):
        raise ValueError("is not an id or a pattern of ids; write several as a list, such as [a_v1, b_*]")
    return pattern.strip()


def without_percent_sign(value: Any) -> Any:
    return value.removesuffix("%").strip() if isinstance(value, str) else value


class ArenaSettings(FrozenModel):
    entrants: tuple[Annotated[str, AfterValidator(_validate_pattern)], ...] = Field(
        (), max_length=MAX_ENTRANTS, description="The ids that enter once they pass their gate; `*` is a wildcard."
    )
    share: Annotated[Number, BeforeValidator(without_percent_sign)] = Field(
        0, ge=0, le=100, description="The percentage of ordinary traffic that the entrants divide."
    )
    max_battles: Integer | None = Field(None, ge=1, description="An entrant is finished after this many battles.")
    max_age: Age | None = Field(None, description="An entrant is finished this long after it was deployed.")
    drop_behind: bool = Field(False, description="An entrant is finished once it is clearly behind the leaders.")
    leaders: Integer = Field(3, ge=1, description="`expire` keeps this many of the best, though they are finished.")
    store_text: bool = Field(False, description="Stores each battle's messages and replies, for `slipway export`.")
    retention: Age = Field(f"{MAX_RETENTION_DAYS}d", description="How long votes and texts are kept, from 1m to 90d.")

    @field_validator("entrants", mode="before")
    @classmethod
    def _accept_one_pattern(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("retention")
    @classmethod
    def _validate_retention(cls, age: str) -> str:
        if not _MIN_RETENTION_SECONDS <= parse_duration(age) <= MAX_RETENTION_DAYS * 86_400:
            raise ValueError(f"must be from 1m to {MAX_RETENTION_DAYS}d")
        return age

    @property
    def retention_seconds(self) -> int:
        return round(parse_duration(self.retention))

    @property
    def finishes_entrants(self) -> bool:
        return bool(self.max_battles or self.max_age or self.drop_behind)

    def admits(self, identifier: str) -> bool:
        return any(matches_pattern(identifier, pattern) for pattern in self.entrants)
