"""A channel: one address whose traffic is shared among submissions."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from submission.base_model import Model, Whole
from submission.names import canonical_id, check_id, find_spelling

WHOLE = 100
# An HTTPRoute has at most 16 rules. Each member takes one, and during a change so does each that leaves.
MOST_MEMBERS = 7

Id = Annotated[str, AfterValidator(check_id)]
Share = Annotated[
    Whole, Field(ge=0, le=WHOLE), BeforeValidator(lambda v: v.removesuffix("%").strip() if isinstance(v, str) else v)
]
Shares = dict[str, int]


class Bounds(Model):
    min: Whole = Field(1, ge=1, description="The fewest replicas.")
    max: Whole | None = Field(None, ge=1, description="The most replicas; by default `min`.")

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.at_most < self.min:
            raise ValueError(f"max is {self.max}, which is below min ({self.min})")
        return self

    @property
    def at_most(self) -> int:
        return self.max or self.min


class ChannelSpec(Model):
    """A channel's file."""

    channel: Id = Field(description="The stack's name, and the model's name in requests.")
    traffic: dict[Id, Share] = Field(
        description="Percentages of up to 7 submissions, totalling 100; one with 0 answers only by name."
    )
    replicas: Bounds | None = Field(None, description="Overrides `cluster.replicas` for each member.")

    @field_validator("traffic", mode="before")
    @classmethod
    def _one_spelling_of_each_member(cls, traffic: Any) -> Any:
        if not isinstance(traffic, dict) or not all(isinstance(name, str) for name in traffic):
            return traffic
        seen: dict[str, str] = {}
        for name in traffic:
            if (first := seen.setdefault(canonical_id(name), name)) != name:
                raise ValueError(f"has {first} and {name}, which name one submission")
        return {name.lower(): share for name, share in traffic.items()}

    @field_validator("traffic")
    @classmethod
    def _all_of_it(cls, traffic: Shares) -> Shares:
        if len(traffic) > MOST_MEMBERS:
            raise ValueError(f"has {len(traffic)} members, and a channel may have {MOST_MEMBERS}")
        if sum(traffic.values()) != WHOLE:
            raise ValueError(f"the shares are percentages, and must add up to {WHOLE}, not {sum(traffic.values())}")
        return traffic

    @model_validator(mode="after")
    def _is_no_member(self) -> Self:
        if self.channel in self.traffic:
            raise ValueError(f"{self.channel} cannot be a member of itself")
        return self

    def has_member(self, identifier: str) -> bool:
        return canonical_id(identifier) in map(canonical_id, self.traffic)

    def respelled(self, ids: Collection[str]) -> Self:
        """Returns the spec with each member that is one of `ids` spelt as it is there."""
        traffic = {find_spelling(name, ids): share for name, share in self.traffic.items()}
        return self.model_copy(update={"traffic": traffic})


def is_channel(fields: Mapping[str, Any]) -> bool:
    return "model_repo" not in fields and ("channel" in fields or "traffic" in fields)


def shares_text(traffic: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {share}%" for name, share in traffic.items())


def with_share(traffic: Shares, member: str, share: int) -> Shares:
    """The others keep their proportions. With all of the traffic, those that had any leave."""
    others = {name: had for name, had in traffic.items() if name != member}
    if share == WHOLE:
        return {name: 0 for name, had in others.items() if not had} | {member: WHOLE}
    parts = {name: divmod(had * (WHOLE - share), sum(others.values())) for name, had in others.items()}
    spare = WHOLE - share - sum(whole for whole, _ in parts.values())
    raised = sorted(parts, key=lambda name: -parts[name][1])[:spare]
    return {name: whole + (name in raised) for name, (whole, _) in parts.items()} | {member: share}
