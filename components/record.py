"""What a stack remembers of its last good update: enough to deploy it again with no file and no Hub."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from submission.base_model import Model, omitted_if
from submission.errors import RefusedError
from submission.plan import PLAN_FORMAT, Plan
from submission.settings.gate import QUALITY_RULES
from submission.spec import BASE_PREFIX
from submission.stored import restore
from targets.site import Site

# The stack output that holds a channel's record, which has no secret.
CHANNEL_RECORD = "channel_record"
# Settings that are no part of any one stack.
_OF_THE_FLEET = ("backend", "organization", "secrets_provider", "capacity", "lifetimes")


class Measured(Model):
    """The quality of a revision that passed the gate, which the next is held against."""

    revision: str
    bits_per_byte: float


class Recorded(Model):
    """The stack's `record` output, which is a Pulumi secret."""

    plan: Plan
    site: Site
    active: bool = True
    api_key: str | None = Field(None, repr=False)
    # The last file in a git repository that it was deployed from, as a path in that repository.
    origin: str | None = None
    measured: Measured | None = omitted_if(None)
    # Of an inactive one: since when, and whether `slipway expire` made it so.
    inactive_since: float | None = omitted_if(None)
    expired: bool = omitted_if(False)

    @property
    def quality_before(self) -> float | None:
        """Of the version that the plan's is to replace."""
        return self.measured.bits_per_byte if self.measured and self.measured.revision != self.plan.revision else None

    def after_check(self, summary: Mapping[str, Any] | None) -> Self:
        """A version that was not measured leaves the figure of the last one that was."""
        if not summary or "bits_per_byte" not in summary:
            return self
        measured = Measured(revision=self.plan.revision, bits_per_byte=summary["bits_per_byte"])
        return self.model_copy(update={"measured": measured})

    def must_be_understood(self) -> Self:
        """Before it is deployed from or compared with. Listing and destroying need only its place."""
        if self.plan.format > PLAN_FORMAT:
            raise RefusedError(
                f"{self.site.submission_id} was last deployed by a later Slipway (format {self.plan.format}). "
                "Upgrade this one to change it."
            )
        return self


def read_record(text: str) -> Recorded:
    """Of any format, migrated to the present one where it is older."""
    recorded = restore(Recorded, text)
    plan = recorded.plan
    if plan.format == 1:  # its pods were told every setting of that day
        told = plan.predictor.model_dump_json(exclude_unset=True) if plan.serving_class else None
        plan = plan.model_copy(update={"format": 2, "pinned_config": told})
    return recorded.model_copy(update={"plan": plan})


def record_key(stack: str, submission_id: str) -> str:
    """The name of the stack output that holds a submission's record."""
    return "record" if stack == submission_id else f"slipway-record-{submission_id}"


def path_in_git(file: Path) -> str | None:
    """The same in every clone. The file need not exist."""
    path = Path(os.path.abspath(file))  # noqa: PTH100 (keeps links)
    root = next((folder for folder in path.parents if os.path.lexists(folder / ".git")), None)
    return os.fsencode(path.relative_to(root)).decode(errors="backslashreplace") if root else None


def shown_fields(recorded: Recorded) -> dict[str, Any]:
    """The record's inputs: plain fields, which `pulumi preview --diff` compares one by one."""
    plan = recorded.plan
    settings = plan.platform.model_dump(
        mode="json", exclude_none=True, exclude={*_OF_THE_FLEET, *plan.platform.unused_sections}
    )
    # Left out, these would read as `auto`.
    settings["gate"] |= {name: "off" for name in QUALITY_RULES if getattr(plan.platform.gate, name) is None}
    if conversations := settings["gate"].get("conversations"):
        digest = hashlib.sha256(json.dumps(conversations).encode()).hexdigest()[:12]
        settings["gate"]["conversations"] = f"{len(conversations)} conversations ({digest})"
    bases = {BASE_PREFIX[each.role]: each.facts.base_commit for each in plan.artifacts if each.facts.base_commit}
    return {
        "spec": plan.resolved_spec.model_dump(mode="json", exclude_none=True),
        "commits": {artifact.role: artifact.facts.commit for artifact in plan.artifacts} | bases,
        "settings": settings,
        "revision": plan.revision,
        "active": recorded.active,
    }
