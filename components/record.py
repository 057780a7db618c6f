"""What a stack remembers of its last good update: enough to deploy it again with no file and no Hub."""

import hashlib
import json
from typing import Any

from pydantic import Field

from submission.model import Model
from submission.plan import Plan
from targets.site import Site


class Recorded(Model):
    """The stack's `record` output, which is a Pulumi secret."""

    plan: Plan
    site: Site
    active: bool = True
    api_key: str | None = Field(None, repr=False)


def next_api_key(given: str | None, before: Recorded | None) -> str | None:
    """A stack keeps its key until it is given another or `none`, so that a forgotten variable never leaves it open."""
    key = given or (before.api_key if before else None)
    return None if key == "none" else key


def shown_fields(recorded: Recorded) -> dict[str, Any]:
    """The record's inputs: plain fields, which `pulumi preview --diff` compares one by one."""
    plan = recorded.plan
    unused = {"serving_classes", "cluster", "route", "namespace"} if plan.platform.target == "local" else set()
    settings = plan.platform.model_dump(
        mode="json", exclude_none=True, exclude={"backend", "secrets_provider", *unused}
    )
    if conversations := settings["gate"].get("conversations"):
        digest = hashlib.sha256(json.dumps(conversations).encode()).hexdigest()[:12]
        settings["gate"]["conversations"] = f"{len(conversations)} conversations ({digest})"
    return {
        "spec": plan.spec.model_dump(mode="json", exclude_none=True),
        "commits": {artifact.role: artifact.facts.commit for artifact in plan.artifacts},
        "settings": settings,
        "revision": plan.revision,
        "active": recorded.active,
    }
