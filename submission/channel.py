"""The channel file: one address whose traffic is split among several submissions."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, field_validator, model_validator

from submission.ages import Age
from submission.base_model import FrozenModel, Number, omitted_if
from submission.names import canonical_id, find_spelling, validate_id
from submission.routing import SLOTS
from submission.settings.arena import ArenaSettings, without_percent_sign
from submission.settings.cluster import ReplicaBounds

TOTAL_PERCENT = 100  # shares are percentages
MIN_SHARE = TOTAL_PERCENT / SLOTS
MAX_MEMBERS = 500
# Thirds and sevenths cannot be written exactly, so the total may be off by this much.
_TOTAL_TOLERANCE = 0.1
_DECIMALS = 6
_SHOWN_SHARES = 12

Shares = dict[str, float]


def rounded_share(share: float) -> float:
    """Removes the error of floating-point arithmetic. A whole share becomes an int, and so is written as one."""
    share = round(share, _DECIMALS)
    return int(share) if share == int(share) else share


def _validate_share(share: float) -> float:
    if 0 < share < MIN_SHARE:
        raise ValueError(f"must be 0, or at least {MIN_SHARE:g}")
    return rounded_share(share)


Id = Annotated[str, AfterValidator(validate_id)]
Percent = Annotated[float, PlainSerializer(rounded_share, return_type=int | float)]
Share = Annotated[
    Number,
    Field(ge=0, le=TOTAL_PERCENT),
    BeforeValidator(without_percent_sign),
    AfterValidator(_validate_share),
    PlainSerializer(rounded_share, return_type=int | float),
]


class ChannelSpec(FrozenModel):
    """A channel file."""

    channel: Id = Field(description="The stack's name, and the model's name in requests.")
    traffic: dict[Id, Share] = Field(
        description="Percentages of up to 500 submissions, totalling 100; one with 0 answers only by name."
    )
    replicas: ReplicaBounds | None = Field(None, description="Overrides `cluster.replicas` for each member.")
    rollback_window: Age = omitted_if("24h", "How long the members that a rollback would restore are kept.")
    arena: ArenaSettings | None = omitted_if(None, "Lets users rank the members and entrants in blind battles.")

    @field_validator("traffic", mode="before")
    @classmethod
    def _normalize_member_ids(cls, traffic: Any) -> Any:
        if not isinstance(traffic, dict) or not all(isinstance(name, str) for name in traffic):
            return traffic
        seen: dict[str, str] = {}
        for name in traffic:
            if (first := seen.setdefault(canonical_id(name), name)) != name:
                raise ValueError(f"has {first} and {name}, which name one submission")
        return {name.lower(): share for name, share in traffic.items()}

    @field_validator("traffic")
    @classmethod
    def _validate_shares(cls, traffic: Shares) -> Shares:
        if len(traffic) > MAX_MEMBERS:
            raise ValueError(f"has {len(traffic)} members, and a channel may have {MAX_MEMBERS}")
        if rounded_share(abs((total := sum(traffic.values())) - TOTAL_PERCENT)) > _TOTAL_TOLERANCE:
            raise ValueError(f"the shares are percentages, and must add up to {TOTAL_PERCENT}, not {total:g}")
        return traffic

    @model_validator(mode="after")
    def _reject_self_as_member(self) -> Self:
        if self.channel in self.traffic:
            raise ValueError(f"{self.channel} cannot be a member of itself")
        return self

    def has_member(self, identifier: str) -> bool:
        return canonical_id(identifier) in map(canonical_id, self.traffic)

    def with_spellings(self, ids: Collection[str]) -> Self:
        """Returns a copy whose members are spelled as in `ids`, where they differ only in case or in `-` for `_`."""
        traffic = {find_spelling(name, ids): share for name, share in self.traffic.items()}
        return self.model_copy(update={"traffic": traffic})


def is_channel(fields: Mapping[str, Any]) -> bool:
    return "model_repo" not in fields and ("channel" in fields or "traffic" in fields)


def format_shares(traffic: Mapping[str, float]) -> str:
    """Lists the shares or, of many, the largest."""
    shown = set(sorted(traffic, key=lambda name: -traffic[name])[:_SHOWN_SHARES])
    text = ", ".join(f"{name} {share:g}%" for name, share in traffic.items() if name in shown)
    return text + (f" and {len(traffic) - len(shown)} more" if len(traffic) > len(shown) else "")


def without_zeros(traffic: Shares) -> Shares:
    return {name: share for name, share in traffic.items() if share}


def incumbent_of(traffic: Shares, newcomer: str) -> str | None:
    """Returns the other member with the largest share, and of several the first by name."""
    others = sorted(without_zeros(traffic).keys() - {newcomer})
    return max(others, key=lambda name: traffic[name], default=None)


def with_share(traffic: Shares, member: str, share: float, incumbent: str) -> Shares:
    """Raises `member` to this share at the incumbent's cost, or as far as the incumbent's share goes."""
    both = traffic.get(member, 0) + traffic[incumbent]
    share = both if rounded_share(both - share) < MIN_SHARE else share
    return traffic | {incumbent: rounded_share(both - share), member: rounded_share(share)}


def scaled_to_total(traffic: Shares) -> Shares:
    """Scales the shares in proportion so that they add up to 100, as after some members have gone."""
    total = sum(traffic.values())
    return {name: rounded_share(round(share * TOTAL_PERCENT / total, 4)) for name, share in traffic.items()}
