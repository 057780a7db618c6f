"""A stack's state, as `pulumi stack export` gives it, in types."""

import json
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any

from components.channels.record import ChannelRecord
from components.record import CHANNEL_RECORD, Recorded, read_record
from submission.sources import join_subfolder
from submission.stored import restore
from targets.backend import backend_of
from targets.site import Site

# Pulumi's mark on an object that stands for a secret.
_SIGNATURE = "4dabf18193072939515e22adb298388d"
_RECORDS = ("record", CHANNEL_RECORD)
_DYNAMIC = "pulumi-python:dynamic/slipway:"
_SUBMISSION, _CHANNEL = "slipway:index:Submission$", "slipway:index:Channel$"


@dataclass(frozen=True)
class Checked:
    """A submission's last version that passed the gate."""

    revision: str
    # None while it is inactive.
    url: str | None
    model_repo: str
    developer_uid: str
    # Its check's `stress` output.
    stress: dict[str, Any] = field(default_factory=dict, compare=False)
    # When its endpoint was deployed or, of an inactive one, removed. 0 where the state does not say.
    since: float = field(default=0, compare=False)
    # Whether `slipway expire` deactivated it.
    expired: bool = False
    # Of a channel, which has no revision, repo or developer.
    traffic: dict[str, int] = field(default_factory=dict, hash=False)
    # The commit of a LoRA's base.
    base_commit: str | None = None


@dataclass(frozen=True)
class Holding:
    """What a stack holds of one submission."""

    site: Site
    checked: Checked | None
    # Both are 0 where an imported state does not say.
    created: float
    # When the checked version or its settings last changed; without one, when anything did.
    changed: float


@dataclass(frozen=True)
class Parts:
    """Which builds and revisions a stack has."""

    # The URIs of finished artifacts.
    built: frozenset[str] = frozenset()
    # The revisions that have answered, and those that have passed their check.
    ready: frozenset[str] = frozenset()
    passed: frozenset[str] = frozenset()
    # The digests and revisions that have an owner, finished or not.
    owned: frozenset[str] = frozenset()


@dataclass(frozen=True)
class StackState:
    deployment: dict[str, Any]

    @cached_property
    def resources(self) -> list[dict[str, Any]]:
        """Those that stand for something real."""
        return [r for r in self.deployment.get("resources") or [] if r.get("custom") and ":providers:" not in r["type"]]

    @property
    def inputs(self) -> dict[str, Any]:
        """By URN, without secrets. A refresh rewrites much that is no change, and so does a check's `before`."""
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
    def is_one_submission(self) -> bool:
        """Whether the `slipway` command may change it: it holds nothing but what Slipway's own program makes."""
        marks = [holding.site.backend for holding in self.holdings]
        is_ours = self.is_channel or all(_SUBMISSION in r["urn"] for r in self.resources)
        return is_ours and all(m == backend_of(m) for m in marks)

    @property
    def is_channel(self) -> bool:
        return bool(self.resources) and all(_CHANNEL in r["urn"] for r in self.resources)

    @property
    def is_expired(self) -> bool:
        return any(holding.checked and holding.checked.expired for holding in self.holdings)

    @cached_property
    def channel(self) -> ChannelRecord | None:
        """None until an update of a channel has succeeded."""
        text = self._all_outputs.get(CHANNEL_RECORD)
        return ChannelRecord.read(text) if text else None

    @property
    def outputs(self) -> dict[str, Any]:
        """The public outputs. Pulumi drops those that are None."""
        absent = dict.fromkeys(("url", "reward_uri", "stress")) if self.has_record else {}
        absent |= {"replicas": None} if CHANNEL_RECORD in self._all_outputs else {}
        return {key: value for key, value in (absent | self._all_outputs).items() if key not in _RECORDS}

    @cached_property
    def record(self) -> Recorded | None:
        """None until an update has succeeded. It needs a state whose secrets are shown."""
        return self.record_under("record")

    def record_under(self, key: str) -> Recorded | None:
        text = self._all_outputs.get(key)
        return read_record(text) if text else None

    @property
    def site(self) -> Site | None:
        sites = (resource.get("outputs", {}).get("site") for resource in self.resources)
        return next((restore(Site, site) for site in sites if site), None)

    @cached_property
    def holdings(self) -> list[Holding]:
        """One for each submission: another's program may declare several."""
        records = {_id_in(record): record for kind in ("Record", "Shares") for record in self._of(kind)}
        return [self._holding(claim, records.get(_id_in(claim))) for claim in self._of("Claim")]

    @cached_property
    def parts(self) -> Parts:
        def values(key: str, *kinds: str) -> frozenset[str]:
            return frozenset(resource["outputs"][key] for kind in kinds for resource in self._of(kind))

        predictors = {json.loads(config)["revision"] for config in values("config", "Predictor")}
        return Parts(
            built=values("uri", "Build"),
            ready=values("revision", "Readiness") | predictors,
            passed=values("revision", "StressCheck"),
            owned=values("digest", "Prefix") | values("revision", "Berth") | values("part", "Part"),
        )

    @property
    def has_secrets_provider(self) -> bool:
        return bool(self.deployment.get("secrets_providers"))

    @property
    def secrets_settings(self) -> dict[str, str]:
        """What the stack's settings file must say for Pulumi to go on encrypting as it has."""
        state = (self.deployment.get("secrets_providers") or {}).get("state") or {}
        if "salt" in state:
            return {"encryptionsalt": state["salt"]}
        if "encryptedkey" in state:
            return {"secretsprovider": state["url"], "encryptedkey": state["encryptedkey"]}
        return {}

    def _of(self, kind: str) -> list[dict[str, Any]]:
        return [resource for resource in self.resources if resource["type"] == _DYNAMIC + kind]

    def _holding(self, claim: dict[str, Any], record: dict[str, Any] | None) -> Holding:
        site, created = restore(Site, claim["outputs"]["site"]), _time(claim, "created")
        if record is None:
            return Holding(site, None, created, max(_time(resource, "modified") for resource in self.resources))
        if traffic := record["outputs"].get("traffic"):
            routed = Checked("", record["outputs"]["url"], "", "", traffic={key: int(n) for key, n in traffic.items()})
            return Holding(site, routed, created, _time(record, "modified"))
        outputs, spec = record["outputs"], record["outputs"]["spec"]
        revision, identifier = outputs["revision"], site.submission_id
        checks = [
            c for c in self._of("StressCheck") if c["outputs"]["revision"] == revision and _id_in(c) == identifier
        ]
        stress = next(((_revealed(check["outputs"].get("result")) or {}).get("summary") for check in checks), None)
        url, developer = outputs.get("url"), spec.get("developer_uid", "")
        since = _time(checks[0], "created") if url and checks else outputs.get("inactive_since", 0)
        expired, base_commit = bool(outputs.get("expired")), outputs.get("commits", {}).get("base")
        source = join_subfolder(spec["model_repo"], spec.get("model_subfolder"))
        checked = Checked(revision, url, source, developer, stress or {}, since, expired, base_commit=base_commit)
        return Holding(site, checked, created, _time(record, "modified"))

    @cached_property
    def _all_outputs(self) -> dict[str, Any]:
        roots = (r for r in self.deployment.get("resources") or [] if r["type"] == "pulumi:pulumi:Stack")
        return {name: _revealed(value) for root in roots for name, value in (root.get("outputs") or {}).items()}


def _time(resource: dict[str, Any], key: str) -> float:
    return datetime.fromisoformat(resource[key]).timestamp() if key in resource else 0


def _id_in(resource: dict[str, Any]) -> str:
    return str(json.loads(resource["outputs"]["site"])["submission_id"])


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return None if _SIGNATURE in value else {key: _without_secrets(item) for key, item in value.items()}
    return [_without_secrets(item) for item in value] if isinstance(value, list) else value


def _revealed(value: Any) -> Any:
    """None for a secret that is not shown."""
    return json.loads(value.get("plaintext", "null")) if isinstance(value, dict) and _SIGNATURE in value else value
