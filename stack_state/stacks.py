"""The kinds of stack that a snapshot can hold, with what can be read of each without decrypting it."""

import time
from dataclasses import dataclass, field
from typing import Any

from stack_state.site import Site
from submission.ages import Ages
from submission.channel import Shares


@dataclass(frozen=True)
class _Stack:
    site: Site
    # Both times are 0 if an imported state lacks them.
    created: float
    changed: float


@dataclass(frozen=True)
class UnfinishedStack(_Stack):
    """A stack with resources and no record: no update of it has succeeded, or its teardown has begun."""


@dataclass(frozen=True)
class SubmissionStack(_Stack):
    """A submission, described by its last version that passed the stress check."""

    revision: str
    # None while the submission is inactive.
    url: str | None
    model_repo: str
    developer_uid: str
    # The commit of a LoRA's base.
    base_commit: str | None = None
    # The summary of its stress check.
    stress: dict[str, Any] = field(default_factory=dict)
    # The time at which its endpoint was deployed or, if it is inactive, removed. 0 if the state lacks it.
    since: float = 0
    # True if `slipway expire` deactivated it.
    expired: bool = False
    # The name of its shared engine, while it is active.
    engine: str | None = None
    # The ages that its own file asks for.
    lifetimes: Ages | None = None

    @property
    def age(self) -> float:
        """The seconds since its endpoint was deployed or removed, or 0 if the state has no times."""
        began = self.since or self.changed
        return time.time() - began if began else 0


@dataclass(frozen=True)
class ChannelStack(_Stack):
    url: str
    # The percentage of requests that each member gets.
    traffic: Shares


Stack = SubmissionStack | ChannelStack | UnfinishedStack
