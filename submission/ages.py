"""Durations as users write them, and the ages at which a submission expires."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from submission.base_model import FrozenModel

_UNITS = {"w": 604_800, "d": 86_400, "h": 3600, "m": 60, "s": 1}


def parse_duration(age: str) -> float:
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", age)):
        raise ValueError("give a number and a unit (s, m, h, d or w), such as 30d")
    return float(match[1]) * _UNITS[match[2]]


def format_duration(seconds: float) -> str:
    unit = next(unit for unit in "dhms" if seconds >= _UNITS[unit] or unit == "s")
    return f"{int(seconds // _UNITS[unit])}{unit}"


def _validate_duration(age: str) -> str:
    parse_duration(age)
    return age


Age = Annotated[str, BeforeValidator(str), AfterValidator(_validate_duration)]


class Ages(FrozenModel):
    """The ages at which `slipway expire` acts. Nothing expires by default."""

    deactivate_idle: Age | None = Field(
        None, description="Deactivates a submission that has had no request for this long, such as `3d`."
    )
    deactivate_after: Age | None = Field(
        None, description="Deactivates a submission this long after its version was deployed, even if it is in use."
    )
    destroy_inactive: Age | None = Field(
        None, description="Destroys a submission that has been inactive for this long."
    )

    def shortened_by(self, other: "Ages | None") -> "Ages":
        """Returns the shorter of each two ages."""
        given = {name: filter(None, (getattr(self, name), getattr(other, name, None))) for name in Ages.model_fields}
        return Ages(**{name: min(ages, key=parse_duration, default=None) for name, ages in given.items()})
