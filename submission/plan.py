"""The deployment plan: a submission with its commits, digests and S3 locations resolved. A stack records it."""

import hashlib
import json
from typing import Any

from submission.base_model import FrozenModel, omitted_if
from submission.facts import ModelFacts, PreflightFindings
from submission.gpus import GpuNeed
from submission.names import dashed_id
from submission.platform import Platform
from submission.prompt_defaults import PromptDefaults
from submission.settings.engines import EngineConfig
from submission.settings.placement import ServingClass
from submission.settings.serving import PredictorConfig, TokenizerChanges
from submission.sources import split_subfolder
from submission.spec import GenerationParams, Profile, Role, Spec

ARTIFACT_FORMAT = 1
# The highest `merge_version` that this release builds. Increase it when a fix changes the weights of some artifacts.
BUILDER_VERSION = 2
# Increase it when an earlier release would misread a plan.
PLAN_FORMAT = 5
# Increase it with any change to the predictor's pod. A running revision keeps its format, so that no pod restarts.
POD_FORMAT = 3
# Raise it with any change to an engine's pod or protocol. Stacks that are deployed from then on get new engines.
ENGINE_FORMAT = 3
# Shared artifacts lie under this prefix of a bucket. No submission id can spell it.
SHARED_PREFIX = "_artifacts/"
COMPILE_CACHE_PREFIX = "_compiled/"
# This is short enough for a Kubernetes name. A lease checks the whole digest.
_ENGINE_NAME_LENGTH = 12


def _digest(value: Any, length: int) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


def build_digest(
    commit: str,
    profile: Profile,
    role: Role,
    base_commit: str | None = None,
    *,
    subfolder: str = "",
    base_subfolder: str = "",
    merge_version: int = 1,
    unmerged: bool = False,
) -> str:
    """Returns the digest of an artifact's inputs. It is long, because stacks copy each other's artifacts by it."""
    # Parts at their defaults are left out, so that an artifact keeps the digest that an earlier release gave it.
    extras = {"subfolder": subfolder, "base_subfolder": base_subfolder, "merge_version": merge_version}
    extras = {name: value for name, value in extras.items() if value not in ("", 1)}
    extras |= {"unmerged": True} if unmerged else {}
    return _digest([ARTIFACT_FORMAT, commit, profile, role, *filter(None, [base_commit, extras])], 24)


def artifact_digest(source: str, facts: ModelFacts, profile: Profile, role: Role, unmerged: bool = False) -> str:
    return build_digest(
        facts.commit,
        profile,
        role,
        facts.base_commit,
        subfolder=split_subfolder(source)[1],
        base_subfolder=split_subfolder(facts.base_repo or "")[1],
        merge_version=facts.merge_version,
        unmerged=unmerged,
    )


def stack_prefix(identifier: str, role: Role) -> str:
    """Returns the S3 prefix of a stack's artifacts of one role."""
    return dashed_id(identifier) + ("_reward/" if role == "reward" else "/")


class ArtifactPlan(FrozenModel):
    role: Role
    source: str
    profile: Profile
    bucket: str
    prefix: str
    digest: str
    facts: ModelFacts
    # True if it is a LoRA alone. Its `facts` are still those of the model that the LoRA and its base make.
    unmerged: bool = omitted_if(False)

    @property
    def uri(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}"

    @property
    def name(self) -> str:
        """The word for it in resource names, stages and timings."""
        return "adapter" if self.unmerged else self.role

    @property
    def is_shared(self) -> bool:
        return self.prefix.startswith(SHARED_PREFIX)

    @property
    def artifact_bytes(self) -> int:
        return (self.facts.adapter if self.unmerged and self.facts.adapter else self.facts).artifact_bytes

    @property
    def source_bytes(self) -> int:
        return (self.facts.adapter if self.unmerged and self.facts.adapter else self.facts).source_bytes

    def as_shared(self, unmerged: bool = False) -> "ArtifactPlan":
        """Returns the plan of the shared artifact with the same source."""
        profile = "none" if unmerged else self.profile
        digest = artifact_digest(self.source, self.facts, profile, self.role, unmerged)
        return self.model_copy(update={"digest": digest, "prefix": f"{SHARED_PREFIX}{digest}/", "unmerged": unmerged})

    def build_arguments(self) -> list[str]:
        """Returns the arguments after `python` that run the quantizer, on both targets."""
        options = ["--profile", self.profile, "--revision", self.facts.commit, "--role", self.role]
        if self.facts.base_repo and self.facts.base_commit:
            options += ["--base", self.facts.base_repo, "--base-revision", self.facts.base_commit]
        if self.facts.merge_version > 1:  # an older build image fails on this flag, instead of building wrong weights
            options += ["--merge-version", str(self.facts.merge_version)]
        options += ["--unmerged"] if self.unmerged else []
        return ["-m", "quantize", self.source, self.uri, *options, "--copy-siblings", "--progress", "json"]


class EnginePlan(FrozenModel):
    # A hash of all that two submissions must have in common to share the engine.
    digest: str
    config: EngineConfig
    # Set if it runs on this machine's GPUs.
    gpu_need: GpuNeed | None = omitted_if(None)

    @property
    def name(self) -> str:
        return self.config.name


class Plan(FrozenModel):
    format: int = 2
    submission_id: str
    # The spec as it was submitted.
    spec: Spec
    # Values for the fields that `spec` omits. None in the plans of earlier releases, whose spec has every field.
    defaults: PromptDefaults | None = omitted_if(None)
    platform: Platform
    model: ArtifactPlan
    reward: ArtifactPlan | None = None
    # The weights that `model` is applied to, if that is an unmerged LoRA.
    base: ArtifactPlan | None = omitted_if(None)
    # None for a stack that an earlier release deployed. Until its next change, its predictor holds the weights itself.
    engine: EnginePlan | None = omitted_if(None)
    findings: PreflightFindings
    # A slow hash of the predictor's API key, where it has one.
    key_fingerprint: str | None = None
    # The exact config that this revision's pods have, if an earlier release serialized it differently.
    pinned_config: str | None = None
    pod_format: int = 1

    @property
    def resolved_spec(self) -> Spec:
        """Returns the spec with the formatters and stop words that are actually served."""
        return self.defaults.apply(self.spec) if self.defaults else self.spec

    @property
    def generation_params(self) -> GenerationParams:
        return self.resolved_spec.generation_params

    @property
    def oldest_format(self) -> int:
        """Returns the oldest format that can hold a plan with no engine, so that earlier releases still read it."""
        spec, model, reward = self.resolved_spec, self.model.facts, self.reward and self.reward.facts
        sources = [source or "" for each in self.artifacts for source in (each.source, each.facts.base_repo)]
        if (
            spec != self.spec
            or any(split_subfolder(source)[1] for source in sources)
            or any((spec.model_subfolder, spec.base_subfolder, spec.reward_subfolder))
            or any(each.facts.merge_version > 1 for each in self.artifacts)
            or (reward and reward.base_commit)
        ):
            return 4
        has_template = any(each.facts.template for each in self.artifacts)
        params = spec.generation_params
        return 3 if has_template or model.base_commit or params.repetition_penalty != 1 or params.min_tokens else 2

    @property
    def artifacts(self) -> list[ArtifactPlan]:
        return [self.model, *([self.reward] if self.reward else [])]

    @property
    def builds(self) -> list[ArtifactPlan]:
        """Every artifact that the stack needs: those of `artifacts`, and an unmerged LoRA's base."""
        return [*([self.base] if self.base else []), *self.artifacts]

    @property
    def weights(self) -> ArtifactPlan:
        return self.base or self.model

    @property
    def adapter(self) -> ArtifactPlan | None:
        return self.model if self.base else None

    @property
    def engine_artifacts(self) -> list[ArtifactPlan]:
        return [artifact for artifact in self.builds if not artifact.unmerged]

    def with_engine(self, config: EngineConfig, gpu_need: GpuNeed | None = None) -> "Plan":
        """Returns the plan with the engine that has this config, and this plan's weights and serving class."""
        dedicated = self.submission_id if self.platform.engines.is_dedicated(self.submission_id) else None
        digest = self._engine_digest(config, [artifact.uri for artifact in self.engine_artifacts], dedicated)
        named = config.model_copy(update={"name": digest[:_ENGINE_NAME_LENGTH]})
        engine = EnginePlan(digest=digest, config=named, gpu_need=gpu_need)
        return self.model_copy(update={"engine": engine, "format": PLAN_FORMAT})

    def _engine_digest(self, config: EngineConfig, artifacts: list[str], dedicated: str | None = None) -> str:
        settings = config.model_dump(mode="json", exclude_defaults=True, exclude={"name"})
        covered: dict[str, Any] = {"format": ENGINE_FORMAT, "artifacts": artifacts, "config": settings}
        covered["dedicated"] = dedicated
        if self.serving_class:
            covered |= {"image": self.platform.image, "class": self.serving_class.revision_settings()}
            covered["pod"] = self.platform.cluster.pod_settings()
        return _digest(covered, 64)

    @property
    def shape_name(self) -> str | None:
        """Returns a name such as `llama-8b-w8a16`, if another model of the shape can take this plan's engine over."""
        facts = self.weights.facts
        if not (self.engine and facts.shape_digest) or self.platform.serving.vllm.url:
            return None
        size = f"{round(facts.parameters / 1e9)}b" if facts.parameters > 95e7 else f"{round(facts.parameters / 1e6)}m"
        family = facts.architecture.removesuffix("ForCausalLM").lower()
        return f"{family}-{size}-{facts.prequantized or self.weights.profile}"

    @property
    def pool_key(self) -> str:
        """Returns a hash that is the same for engines which differ only in the values of their weights."""
        assert self.engine
        artifacts = [str(self.weights.facts.shape_digest), *([self.reward.uri] if self.reward else [])]
        store = self.platform.s3 and self.platform.s3.model_dump()
        return _digest([self._engine_digest(self.engine.config, artifacts), store], 24)

    @property
    def compile_cache_uri(self) -> str | None:
        """Returns the S3 prefix for what vLLM compiles for this config, image and serving class on a cluster."""
        if not (self.engine and self.platform.serving.starts_vllm):
            return None
        key = self._engine_digest(self.engine.config, [self.weights.facts.config_digest or self.weights.digest])[:24]
        return f"s3://{self.platform.models_bucket}/{COMPILE_CACHE_PREFIX}{key}/"

    @property
    def serving_class(self) -> ServingClass | None:
        return next((c for c in self.platform.serving_classes if c.name == self.findings.serving_class), None)

    @property
    def revision(self) -> str:
        """Returns a hash of everything that affects the endpoint's replies or its pod.

        Settings at their defaults are left out, so that a release which adds a setting restarts nothing.
        """
        covered: dict[str, Any] = {
            "artifacts": [artifact.digest for artifact in self.artifacts],
            "predictor": self._predictor(revision="").model_dump(mode="json", exclude_defaults=True),
            "key": self.key_fingerprint,
        }
        if self.engine:
            covered["engine"] = self.engine.digest
            if self.serving_class:
                covered["image"] = self.platform.predictor_image
                covered["pod"] = self.platform.cluster.predictor.model_dump(mode="json", exclude_defaults=True)
        elif self.serving_class:
            covered["image"] = self.platform.image
            covered["class"] = self.serving_class.revision_settings()
            covered["pod"] = self.platform.cluster.pod_settings()
        return _digest(covered, 8)

    @property
    def predictor(self) -> PredictorConfig:
        return self._predictor(self.revision)

    @property
    def pod_config(self) -> str:
        """Returns JSON without defaults, since a new setting must neither patch a live pod nor reach an older image."""
        return self.pinned_config or self.predictor.model_dump_json(exclude_defaults=True)

    @property
    def predict_path(self) -> str:
        return f"/v1/models/{dashed_id(self.submission_id)}:predict"

    def _predictor(self, revision: str) -> PredictorConfig:
        spec, adapter = self.resolved_spec, self.adapter and self.adapter.facts.adapter
        return PredictorConfig(
            name=dashed_id(self.submission_id),
            model_name=spec.model_name or self.submission_id,
            revision=revision,
            formatter=spec.formatter,
            reward_formatter=spec.reward_formatter,
            generation_params=spec.generation_params,
            serving=self.platform.serving.without_preflight_settings(),
            tokenizer_changes=adapter.tokenizer_changes if adapter else TokenizerChanges(),
        )
