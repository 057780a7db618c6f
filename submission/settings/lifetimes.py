"""The platform file's `lifetimes` and `capacity` sections."""

import re
from collections.abc import Mapping
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from submission.base_model import FrozenModel, Integer, omitted_if
from submission.names import matches_pattern

_UNITS = {"w": 604_800, "d": 86_400, "h": 3600, "m": 60, "s": 1}
_SHOWN_HOLDERS = 30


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


class Lifetimes(FrozenModel):
    """The rules that `slipway expire` applies. Nothing expires by default."""

    deactivate_idle: Age | None = Field(
        None, description="Deactivates a submission that has had no request for this long, such as `3d`."
    )
    deactivate_after: Age | None = Field(
        None, description="Deactivates a submission this long after its version was deployed, even if it is in use."
    )
    destroy_inactive: Age | None = Field(
        None, description="Destroys a submission that has been inactive for this long."
    )
    protected: tuple[str, ...] = Field((), description="The ids that never expire; `*` is a wildcard.")

    def protects(self, identifier: str) -> bool:
        return any(matches_pattern(identifier, pattern.strip()) for pattern in self.protected)


class Capacity(FrozenModel):
    """The caps on live endpoints and on GPUs. An endpoint that is already live may always be updated."""

    endpoints: Integer | None = Field(None, ge=0, description="The most endpoints in all.")
    endpoints_per_developer: Integer | None = Field(
        None, ge=0, description="The most endpoints for each `developer_uid`."
    )
    gpus: Integer | None = omitted_if(
        None, "The most GPUs that engines can scale to; locally each engine counts as one.", ge=0
    )

    @property
    def is_limited(self) -> bool:
        """True if endpoints are capped."""
        return (self.endpoints, self.endpoints_per_developer) != (None, None)

    def refusal(self, identifier: str, developer: str, live: Mapping[str, str]) -> str | None:
        """Returns the refusal if a new endpoint would exceed a cap. `live` maps each counted id to its developer."""
        if identifier in live:
            return None
        own = [name for name, uid in live.items() if uid.casefold() == developer.casefold()]
        for key, whose, holders in (("endpoints_per_developer", f" for {developer}", own), ("endpoints", "", [*live])):
            if (limit := getattr(self, key)) is not None and len(holders) >= limit:
                more = f" and {len(holders) - _SHOWN_HOLDERS} more" if len(holders) > _SHOWN_HOLDERS else ""
                held = ", ".join(sorted(holders)[:_SHOWN_HOLDERS]) + more
                remedy = f" The places are held by {held}. Deactivate or destroy one first." if holders else ""
                cap = f"{limit}{whose} (capacity.{key})"
                return f"{identifier} needs an endpoint, and this platform allows {cap}.{remedy}"
        return None
