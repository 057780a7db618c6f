"""The platform file's `lifetimes` and `capacity` sections."""

from collections.abc import Mapping

from pydantic import Field

from submission.ages import Ages
from submission.base_model import FrozenModel, Integer, omitted_if
from submission.names import matches_pattern

_SHOWN_HOLDERS = 30


class Lifetimes(Ages):
    """The platform's rules for `slipway expire`."""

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
