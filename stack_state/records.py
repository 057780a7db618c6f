"""The record that a stack keeps of its last good update. It is enough to deploy again with no file and no Hub."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, Self

from pydantic import Field

from stack_state.site import Site
from submission.base_model import FrozenModel, omitted_if
from submission.channel import ChannelSpec, Percent, Shares
from submission.errors import RefusedError
from submission.plan import PLAN_FORMAT, Plan
from submission.platform import Platform
from submission.reading import with_derived_fields
from submission.settings.gate import QUALITY_RULES
from submission.sources import is_folder
from submission.spec import BASE_PREFIX, Spec
from submission.stored import restore

# The stack output that holds a channel's record, which has no secret.
CHANNEL_RECORD = "channel_record"
_CHANNEL_FORMAT = 1
# These settings belong to no single stack, so a change of them updates none.
_PLATFORM_WIDE_SETTINGS = ("backend", "organization", "secrets_provider", "capacity", "lifetimes")


class MeasuredQuality(FrozenModel):
    """The quality of a revision that passed the gate. The next revision is compared with it."""

    revision: str
    bits_per_byte: float


class SubmissionRecord(FrozenModel):
    """A submission's `record` output, which is a Pulumi secret."""

    plan: Plan
    site: Site
    active: bool = True
    api_key: str | None = Field(None, repr=False)
    # The path, within the git repository, of the file that the submission was last deployed from.
    origin: str | None = None
    measured: MeasuredQuality | None = omitted_if(None)
    # The time at which the submission was deactivated, and whether `slipway expire` did that.
    inactive_since: float | None = omitted_if(None)
    expired: bool = omitted_if(False)

    @classmethod
    def read(cls, text: str) -> Self:
        """Parses a record of any format, and migrates an older one."""
        record = restore(cls, text)
        plan = record.plan
        if plan.format == 1:  # its pods were given every setting that existed then
            config = plan.predictor.model_dump_json(exclude_unset=True) if plan.serving_class else None
            plan = plan.model_copy(update={"format": 2, "pinned_config": config})
        return record.model_copy(update={"plan": plan})

    @property
    def previous_quality(self) -> float | None:
        """The bits per byte of the revision that the plan replaces."""
        return self.measured.bits_per_byte if self.measured and self.measured.revision != self.plan.revision else None

    def with_measured_quality(self, summary: Mapping[str, Any] | None) -> Self:
        """Adds the quality from a stress check's summary. If that has none, the earlier figure stays."""
        if not summary or "bits_per_byte" not in summary:
            return self
        measured = MeasuredQuality(revision=self.plan.revision, bits_per_byte=summary["bits_per_byte"])
        return self.model_copy(update={"measured": measured})

    def require_known_format(self) -> Self:
        """Refuses a later release's record, which can be listed and destroyed but not deployed or compared."""
        if self.plan.format > PLAN_FORMAT:
            raise RefusedError(
                f"{self.site.submission_id} was last deployed by a later Slipway (format {self.plan.format}). "
                "Upgrade this one to change it."
            )
        return self


class ChannelRecord(FrozenModel):
    """A channel's `channel_record` output."""

    format: int = _CHANNEL_FORMAT
    spec: ChannelSpec
    # The shares before the last change, and those that rollbacks have left. The live route has both too, and decides.
    before: dict[str, Percent] | None = None
    rolled_back: tuple[Shares, ...] = omitted_if(())
    site: Site
    # The path of the channel's file: `origin` within the git repository, `file` on this machine (local target only).
    origin: str | None = None
    file: str | None = None

    @classmethod
    def read(cls, text: str) -> Self:
        record = restore(cls, text)
        if record.format > _CHANNEL_FORMAT:
            raise RefusedError(f"{record.site.submission_id} was last changed by a later Slipway. Upgrade this one.")
        return record

    def rollback_shares(self, deploying: ChannelSpec) -> dict[str, float] | None:
        """Returns the shares that a rollback will restore once `deploying` has replaced this record's spec."""
        return self.before if deploying.traffic == self.spec.traffic else self.spec.traffic


def record_key(stack: str, submission_id: str) -> str:
    """Returns the name of the stack output that holds a submission's record."""
    return "record" if stack == submission_id else f"slipway-record-{submission_id}"


def path_in_git(file: Path) -> str | None:
    """Returns the file's path within its git repository, if it is in one. The file need not exist."""
    path = Path(os.path.abspath(file))  # noqa: PTH100 (keeps links)
    root = next((folder for folder in path.parents if os.path.lexists(folder / ".git")), None)
    return os.fsencode(path.relative_to(root)).decode(errors="backslashreplace") if root else None


def record_inputs(record: SubmissionRecord) -> dict[str, Any]:
    """Returns the inputs of the Record resource: plain fields, which `pulumi preview --diff` compares one by one."""
    plan = record.plan
    settings = plan.platform.model_dump(
        mode="json", exclude_none=True, exclude={*_PLATFORM_WIDE_SETTINGS, *plan.platform.unused_sections}
    )
    # A disabled rule is None, and would look like the default, `auto`, if it were left out.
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
        "active": record.active,
    }


def spec_as_deployed(spec: Spec, identifier: str, platform: Platform) -> Spec:
    """Returns the spec as a record holds it: with its derived fields and the platform's default reward model."""
    spec, default = with_derived_fields(spec, identifier), platform.default_reward
    if spec.reward_repo or default is None:
        return spec
    update: dict[str, object] = {"reward_repo": default.repo, "reward_revision": default.revision}
    if default.formatter and "reward_formatter" not in spec.model_fields_set:
        update["reward_formatter"] = default.formatter
    return spec.model_copy(update=update)


def with_portable_paths(spec: Spec) -> Spec:
    """Replaces each folder's path by its base name, so that specs from different clones can be compared."""
    return spec.model_copy(update={key: PurePosixPath(at).name for key, at in spec.sources.items() if is_folder(at)})
