"""The channel file: one address whose traffic is split among several submissions."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from submission.base_model import FrozenModel, Integer
from submission.names import canonical_id, find_spelling, validate_id

TOTAL_PERCENT = 100  # shares are percentages
# An HTTPRoute has at most 16 rules. Each member (a submission) takes one, as does one that is being removed.
MAX_MEMBERS = 7

Id = Annotated[str, AfterValidator(validate_id)]
Share = Annotated[
    Integer,
    Field(ge=0, le=TOTAL_PERCENT),
    BeforeValidator(lambda v: v.removesuffix("%").strip() if isinstance(v, str) else v),
]
Shares = dict[str, int]


class ReplicaBounds(FrozenModel):
    min: Integer = Field(1, ge=1, description="The fewest replicas.")
    max: Integer | None = Field(None, ge=1, description="The most replicas; by default `min`.")

    @model_validator(mode="after")
    def _validate_order(self) -> Self:
        if self.effective_max < self.min:
            raise ValueError(f"max is {self.max}, which is below min ({self.min})")
        return self

    @property
    def effective_max(self) -> int:
        return self.max or self.min


class ChannelSpec(FrozenModel):
    """A channel file."""

    channel: Id = Field(description="The stack's name, and the model's name in requests.")
    traffic: dict[Id, Share] = Field(
        description="Percentages of up to 7 submissions, totalling 100; one with 0 answers only by name."
    )
    replicas: ReplicaBounds | None = Field(None, description="Overrides `cluster.replicas` for each member.")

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
        if sum(traffic.values()) != TOTAL_PERCENT:
            raise ValueError(
                f"the shares are percentages, and must add up to {TOTAL_PERCENT}, not {sum(traffic.values())}"
            )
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


def format_shares(traffic: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {share}%" for name, share in traffic.items())


def with_share(traffic: Shares, member: str, share: int) -> Shares:
    """Gives `member` this share, and scales the others in proportion. At 100, others that had traffic are dropped."""
    others = {name: old_share for name, old_share in traffic.items() if name != member}
    if share == TOTAL_PERCENT:
        return {name: 0 for name, old_share in others.items() if not old_share} | {member: TOTAL_PERCENT}
    parts = {
        name: divmod(old_share * (TOTAL_PERCENT - share), sum(others.values())) for name, old_share in others.items()
    }
    remainder = TOTAL_PERCENT - share - sum(floor for floor, _ in parts.values())
    rounded_up = sorted(parts, key=lambda name: -parts[name][1])[:remainder]
    return {name: floor + (name in rounded_up) for name, (floor, _) in parts.items()} | {member: share}
