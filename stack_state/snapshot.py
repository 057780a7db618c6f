"""Typed access to a stack's state, as `pulumi stack export` prints it."""

import json
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from stack_state.backends import fingerprint_from_owner_id
from stack_state.records import CHANNEL_RECORD, ChannelRecord, SubmissionRecord
from stack_state.site import Site
from stack_state.stacks import ChannelStack, Stack, SubmissionStack, UnfinishedStack
from submission.ages import Ages
from submission.channel import rounded_share
from submission.sources import join_subfolder
from submission.stored import restore

# Pulumi puts this key into an object that stands for a secret.
_SECRET_TAG = "4dabf18193072939515e22adb298388d"
_RECORD_OUTPUTS = ("record", CHANNEL_RECORD)
_DYNAMIC_TYPE_PREFIX = "pulumi-python:dynamic/slipway:"
_SUBMISSION, _CHANNEL = "slipway:index:Submission$", "slipway:index:Channel$"


@dataclass(frozen=True)
class Inventory:
    """The builds and revisions that a stack has."""

    # The URIs of finished artifacts.
    built: frozenset[str] = frozenset()
    # The revisions that have become ready, and those that have passed their stress check.
    ready: frozenset[str] = frozenset()
    passed: frozenset[str] = frozenset()
    # The build digests, engines and revisions that were begun, finished or not. Berth and Part are stored types.
    owned: frozenset[str] = frozenset()


@dataclass(frozen=True)
class StackSnapshot:
    deployment: dict[str, Any]

    @cached_property
    def resources(self) -> list[dict[str, Any]]:
        """The custom resources. Components and provider instances are left out."""
        return [r for r in self.deployment.get("resources") or [] if r.get("custom") and ":providers:" not in r["type"]]

    @property
    def inputs(self) -> dict[str, Any]:
        """Each resource's inputs by URN. Secrets and a stress check's `before` are blanked: they vary on their own."""
        return {r["urn"]: _without_secrets((r.get("inputs") or {}) | {"before": None}) for r in self.resources}

    @property
    def has_record(self) -> bool:
        return "record" in self._all_outputs

    @property
    def is_inactive(self) -> bool:
        return self.has_record and not self._all_outputs.get("url")

    @property
    def has_pending_operations(self) -> bool:
        return bool(self.deployment.get("pending_operations"))

    @property
    def is_managed(self) -> bool:
        """True if the stack holds only what Slipway's own program creates, so that `slipway` may change it."""
        owner_ids = [stack.site.owner_id for stack in self.stacks]
        has_only_slipway_resources = self.is_channel or all(_SUBMISSION in r["urn"] for r in self.resources)
        return has_only_slipway_resources and all(each == fingerprint_from_owner_id(each) for each in owner_ids)

    @property
    def is_channel(self) -> bool:
        return bool(self.resources) and all(_CHANNEL in r["urn"] for r in self.resources)

    @property
    def is_expired(self) -> bool:
        return any(isinstance(stack, SubmissionStack) and stack.expired for stack in self.stacks)

    @property
    def has_finished_update(self) -> bool:
        """True if a Record resource exists, even if the update was killed before it could export its outputs."""
        return not all(isinstance(stack, UnfinishedStack) for stack in self.stacks)

    @cached_property
    def channel(self) -> ChannelRecord | None:
        """The channel's record, or None until an update of a channel has succeeded."""
        text = self._all_outputs.get(CHANNEL_RECORD)
        return ChannelRecord.read(text) if text else None

    @property
    def outputs(self) -> dict[str, Any]:
        """The public outputs, including those that Pulumi dropped because they are None."""
        absent = dict.fromkeys(("url", "reward_uri", "stress", "engine")) if self.has_record else {}
        absent |= {"replicas": None} if CHANNEL_RECORD in self._all_outputs else {}
        return {key: value for key, value in (absent | self._all_outputs).items() if key not in _RECORD_OUTPUTS}

    @cached_property
    def record(self) -> SubmissionRecord | None:
        """The submission's record, or None until an update has succeeded. It needs a state with secrets shown."""
        return self.record_under("record")

    def record_under(self, key: str) -> SubmissionRecord | None:
        text = self._all_outputs.get(key)
        return SubmissionRecord.read(text) if text else None

    @property
    def site(self) -> Site | None:
        sites = (resource.get("outputs", {}).get("site") for resource in self.resources)
        return next((restore(Site, site) for site in sites if site), None)

    @cached_property
    def stacks(self) -> list[Stack]:
        """One entry for each submission or channel, since a user's own program may declare several."""
        records = {_submission_id(record): record for kind in ("Record", "Shares") for record in self._of_type(kind)}
        return [self._read_stack(claim, records.get(_submission_id(claim))) for claim in self._of_type("Claim")]

    @cached_property
    def inventory(self) -> Inventory:
        def values(key: str, *kinds: str) -> frozenset[str]:
            return frozenset(resource["outputs"][key] for kind in kinds for resource in self._of_type(kind))

        predictors = {json.loads(config)["revision"] for config in values("config", "Predictor")}
        engines = {json.loads(engine)["name"] for engine in values("engine", "EngineLease")}
        return Inventory(
            built=values("uri", "Build", "SharedBuild"),
            ready=values("revision", "Readiness") | predictors,
            passed=values("revision", "StressCheck"),
            owned=values("digest", "Prefix", "ArtifactLease")
            | values("revision", "Berth")
            | values("part", "Part")
            | engines,
        )

    @property
    def has_secrets_provider(self) -> bool:
        return bool(self.deployment.get("secrets_providers"))

    @property
    def secrets_settings(self) -> dict[str, str]:
        """The entries that the stack's settings file needs for Pulumi to keep its encryption key."""
        state = (self.deployment.get("secrets_providers") or {}).get("state") or {}
        if "salt" in state:
            return {"encryptionsalt": state["salt"]}
        if "encryptedkey" in state:
            return {"secretsprovider": state["url"], "encryptedkey": state["encryptedkey"]}
        return {}

    def _of_type(self, kind: str) -> list[dict[str, Any]]:
        return [resource for resource in self.resources if resource["type"] == _DYNAMIC_TYPE_PREFIX + kind]

    def _read_stack(self, claim: dict[str, Any], record: dict[str, Any] | None) -> Stack:
        site, created = restore(Site, claim["outputs"]["site"]), _time(claim, "created")
        if record is None:
            return UnfinishedStack(site, created, max(_time(resource, "modified") for resource in self.resources))
        outputs, changed = record["outputs"], _time(record, "modified")
        if traffic := outputs.get("traffic"):
            return ChannelStack(
                site, created, changed, outputs["url"], {key: rounded_share(n) for key, n in traffic.items()}
            )
        spec, url = outputs["spec"], outputs.get("url")
        checks = (each for each in self._of_type("StressCheck") if _submission_id(each) == site.submission_id)
        check = next((each for each in checks if each["outputs"]["revision"] == outputs["revision"]), None)
        return SubmissionStack(
            site,
            created,
            changed,
            revision=outputs["revision"],
            url=url,
            model_repo=join_subfolder(spec["model_repo"], spec.get("model_subfolder")),
            developer_uid=spec.get("developer_uid", ""),
            base_commit=outputs.get("commits", {}).get("base"),
            stress=(check and (_revealed(check["outputs"].get("result")) or {}).get("summary")) or {},
            since=_time(check, "created") if url and check else outputs.get("inactive_since", 0),
            expired=bool(outputs.get("expired")),
            engine=outputs.get("engine"),
            lifetimes=restore(Ages, spec["lifetimes"]) if spec.get("lifetimes") else None,
        )

    @cached_property
    def _all_outputs(self) -> dict[str, Any]:
        roots = (r for r in self.deployment.get("resources") or [] if r["type"] == "pulumi:pulumi:Stack")
        return {name: _revealed(value) for root in roots for name, value in (root.get("outputs") or {}).items()}


def _time(resource: dict[str, Any], key: str) -> float:
    return datetime.fromisoformat(resource[key]).timestamp() if key in resource else 0


def _submission_id(resource: dict[str, Any]) -> str:
    return str(json.loads(resource["outputs"]["site"])["submission_id"])


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return None if _SECRET_TAG in value else {key: _without_secrets(item) for key, item in value.items()}
    return [_without_secrets(item) for item in value] if isinstance(value, list) else value


def _revealed(value: Any) -> Any:
    """Unwraps a secret. Returns None for one that was exported without its plain text."""
    return json.loads(value.get("plaintext", "null")) if isinstance(value, dict) and _SECRET_TAG in value else value
