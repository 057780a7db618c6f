"""A stack's state, as `pulumi stack export --show-secrets` gives it."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from components.record import Recorded
from targets.site import Site

# Pulumi's mark on an object that stands for a secret.
_SIGNATURE = "4dabf18193072939515e22adb298388d"


@dataclass(frozen=True)
class StackState:
    deployment: dict[str, Any]

    @property
    def resources(self) -> list[dict[str, Any]]:
        """Those that stand for something real."""
        return [r for r in self.deployment.get("resources") or [] if r.get("custom") and ":providers:" not in r["type"]]

    @property
    def has_pending_operations(self) -> bool:
        return bool(self.deployment.get("pending_operations"))

    @property
    def outputs(self) -> dict[str, Any]:
        """The public outputs. Pulumi drops those that are None."""
        absent = dict.fromkeys(("url", "reward_uri", "stress")) if self.record else {}
        return {name: value for name, value in (absent | self._all_outputs).items() if name != "record"}

    @cached_property
    def record(self) -> Recorded | None:
        """None until an update has succeeded."""
        text = self._all_outputs.get("record")
        return Recorded.model_validate_json(text) if text else None

    @property
    def site(self) -> Site | None:
        sites = (resource.get("outputs", {}).get("site") for resource in self.resources)
        return next((Site.model_validate_json(site) for site in sites if site), None)

    @property
    def secrets_settings(self) -> dict[str, str]:
        """What the stack's settings file must say for Pulumi to go on encrypting as it has."""
        state = (self.deployment.get("secrets_providers") or {}).get("state") or {}
        if "salt" in state:
            return {"encryptionsalt": state["salt"]}
        if "encryptedkey" in state:
            return {"secretsprovider": state["url"], "encryptedkey": state["encryptedkey"]}
        return {}

    @cached_property
    def _all_outputs(self) -> dict[str, Any]:
        roots = (r for r in self.deployment.get("resources") or [] if r["type"] == "pulumi:pulumi:Stack")
        return {name: _revealed(value) for root in roots for name, value in (root.get("outputs") or {}).items()}


def _revealed(value: Any) -> Any:
    return json.loads(value["plaintext"]) if isinstance(value, dict) and _SIGNATURE in value else value
