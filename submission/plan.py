"""A submission with everything decided: commits, digests, places. It is what a stack deploys, and what it records."""

import hashlib
import json
from typing import Any

from submission.facts import Findings, ModelFacts
from submission.model import Model
from submission.names import s3_name
from submission.placement import ServingClass
from submission.platform import Platform
from submission.serving import PredictorConfig
from submission.spec import Profile, Role, Spec

ARTIFACT_FORMAT = 1
# Raise it when an earlier release would misread a plan, and migrate in `components.record.read_record`.
PLAN_FORMAT = 3
# Of a plan with no chat template, adapter, repetition_penalty or min_tokens.
PLAIN_PLAN_FORMAT = 2
# Raise it with any change to the predictor's pod. A revision keeps the one that it began with, so no pod restarts.
POD_FORMAT = 2


def _digest(value: Any, length: int) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


def build_digest(commit: str, profile: Profile, role: Role, base_commit: str | None = None) -> str:
    """Names an artifact's content. It is long, because stacks copy each other's artifacts by it."""
    return _digest([ARTIFACT_FORMAT, commit, profile, role, *filter(None, [base_commit])], 24)


def stack_prefix(identifier: str, role: Role) -> str:
    """Where all of a stack's artifacts of one role lie in their bucket."""
    return s3_name(identifier) + ("_reward/" if role == "reward" else "/")


class ArtifactPlan(Model):
    role: Role
    source: str
    profile: Profile
    bucket: str
    prefix: str
    digest: str
    facts: ModelFacts

    @property
    def uri(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}"

    def build_arguments(self) -> list[str]:
        """What follows `python`, on both targets."""
        options = ["--profile", self.profile, "--revision", self.facts.commit, "--role", self.role]
        if self.facts.base_repo and self.facts.base_commit:
            options += ["--base", self.facts.base_repo, "--base-revision", self.facts.base_commit]
        return ["-m", "quantize", self.source, self.uri, *options, "--copy-siblings", "--progress", "json"]


class Plan(Model):
    format: int = PLAIN_PLAN_FORMAT
    submission_id: str
    spec: Spec
    platform: Platform
    model: ArtifactPlan
    reward: ArtifactPlan | None = None
    findings: Findings
    # A slow hash of the predictor's API key, where it has one.
    key_fingerprint: str | None = None
    # What this revision's pods were told, where an earlier release wrote it in another way.
    pinned_config: str | None = None
    pod_format: int = 1

    @property
    def artifacts(self) -> list[ArtifactPlan]:
        return [self.model, *([self.reward] if self.reward else [])]

    @property
    def serving_class(self) -> ServingClass | None:
        return next((c for c in self.platform.serving_classes if c.name == self.findings.serving_class), None)

    @property
    def revision(self) -> str:
        """Covers what changes the endpoint's answers or its pod.

        Settings at their defaults are left out, so that a release which adds a setting restarts nothing.
        """
        covered: dict[str, Any] = {
            "artifacts": [artifact.digest for artifact in self.artifacts],
            "predictor": self._predictor(revision="").model_dump(mode="json", exclude_defaults=True),
            "key": self.key_fingerprint,
        }
        if self.serving_class:
            covered["image"] = self.platform.image
            covered["class"] = self.serving_class.revision_settings()
            covered["pod"] = self.platform.cluster.pod_settings()
        return _digest(covered, 8)

    @property
    def predictor(self) -> PredictorConfig:
        return self._predictor(self.revision)

    @property
    def pod_config(self) -> str:
        """Only what differs from the defaults: a new setting must neither patch a live pod nor reach an older image."""
        return self.pinned_config or self.predictor.model_dump_json(exclude_defaults=True)

    @property
    def predict_path(self) -> str:
        return f"/v1/models/{s3_name(self.submission_id)}:predict"

    def _predictor(self, revision: str) -> PredictorConfig:
        serving = self.platform.serving
        # Only preflight reads these, so listing one restarts nothing.
        vllm = serving.vllm.model_copy(update={"architectures": ()}) if serving.vllm.architectures else serving.vllm
        return PredictorConfig(
            name=s3_name(self.submission_id),
            model_name=self.spec.model_name or self.submission_id,
            revision=revision,
            formatter=self.spec.formatter,
            reward_formatter=self.spec.reward_formatter,
            generation_params=self.spec.generation_params,
            serving=serving.model_copy(update={"vllm": vllm}),
        )
