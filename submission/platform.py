"""The platform file: the operator's settings, which a submission cannot choose."""

from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from submission.base_model import FrozenModel, Integer, omitted_if
from submission.errors import RefusedError
from submission.gpus import has_gpu_device
from submission.names import MAX_NAMESPACE
from submission.settings.cluster import ClusterSettings, RouteSettings
from submission.settings.engines import EngineSettings
from submission.settings.gate import LOCAL_DEFAULTS, Gate
from submission.settings.lifetimes import Capacity, Lifetimes
from submission.settings.placement import DEFAULT_CLASSES, ServingClass
from submission.settings.serving import ServingSettings
from submission.settings.spares import SpareRule
from submission.sources import is_folder, split_url
from submission.spec import Formatter, Revision, Source, Spec

PLATFORM_VARIABLE = "SLIPWAY_PLATFORM"
_LIMIT_HELP = "The most a submission may request."

Target = Literal["local", "kubernetes"]
Bucket = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]$")]
Organization = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", max_length=100)]
Url = Annotated[str, Field(pattern=r"^https?://[^\s/@]+/?$")]


class S3Settings(FrozenModel):
    """An external S3 store. Its keys come from the usual AWS variables, profile or role, never from this file."""

    endpoint: Url | None = Field(None, description="The store's URL; by default AWS.")
    region: str = Field("us-east-1", min_length=1, description="The buckets' region.")


class Limits(FrozenModel):
    best_of: Integer = Field(64, ge=1, description=_LIMIT_HELP)
    max_input_tokens: Integer = Field(8192, ge=16, description=_LIMIT_HELP)
    max_output_tokens: Integer = Field(512, ge=1, description=_LIMIT_HELP)
    private_repos: tuple[str, ...] = Field((), description="Private repos that your token may open, such as `acme/*`.")

    def allows_private(self, repo: str) -> bool:
        return any(fnmatchcase(repo.lower(), pattern.lower()) for pattern in self.private_repos)


class DefaultReward(FrozenModel):
    repo: Source = Field(description="Its Hub id, URL or folder.")
    revision: Revision = Field("main", description="A branch, tag or commit.")
    formatter: Formatter | None = Field(None, description="The default `reward_formatter`.")

    @model_validator(mode="before")
    @classmethod
    def _take_revision_from_url(cls, data: Any) -> Any:
        repo = data.get("repo") if isinstance(data, dict) else None
        if not (revision := split_url(repo)[1] if isinstance(repo, str) else None):
            return data
        if data.get("revision", revision) != revision:
            raise ValueError(f"repo names the revision {revision:.100}, but revision is another: keep one")
        return {**data, "revision": revision}


class Platform(FrozenModel):
    """A platform file."""

    target: Target = Field("local", description="`kubernetes` requires `namespace`, `image` and both buckets.")
    namespace: str = Field(
        "slipway",
        pattern=r"^[a-z0-9]([a-z0-9-]*[a-z0-9])?$",
        max_length=MAX_NAMESPACE,
        description="The Kubernetes namespace.",
    )
    image: str | None = Field(None, pattern=r"^\S+$", description="The engines' image; a change rolls each endpoint.")
    build_image: str | None = Field(None, pattern=r"^\S+$", description="The quantizer's image; by default `image`.")
    predictor_image: str | None = omitted_if(None, "The predictors' image; by default `image`.", pattern=r"^\S+$")
    models_bucket: Bucket = Field("slipway-models", description="Holds models and the journal.")
    rewards_bucket: Bucket = Field("slipway-rewards", description="Holds reward models.")
    backend: str | None = Field(None, description="Pulumi's backend; by default your login, else (locally) a folder.")
    organization: Organization | None = omitted_if(None, "The Pulumi Cloud organization; set it for a team.")
    secrets_provider: str | None = Field(None, description="Encrypts new stacks' secrets; by default a passphrase.")
    s3: S3Settings | None = Field(
        None, description="An S3 store with conditional writes; without it, the local target runs MinIO."
    )
    limits: Limits = Field(Limits(), description="Limits on submissions.")
    capacity: Capacity = omitted_if(Capacity(), "Caps on live endpoints and GPUs.")
    lifetimes: Lifetimes = omitted_if(Lifetimes(), "When submissions expire; ages end in s, m, h, d or w.")
    default_reward: DefaultReward | None = Field(None, description="The reward model of submissions that name none.")
    gate: Gate = Field(Gate(), description="The stress check; null turns a latency or quality rule off.")
    serving: ServingSettings = Field(
        ServingSettings(), description="How predictors and engines run; a change rolls each endpoint."
    )
    engines: EngineSettings = omitted_if(EngineSettings(), "How submissions share engines; a change rolls them.")
    spares: tuple[SpareRule, ...] = omitted_if(
        (), "Idle engines for new fine-tunes; the first rule that matches applies."
    )
    serving_classes: tuple[ServingClass, ...] = Field(
        DEFAULT_CLASSES, min_length=1, description="Engine sizes; preflight picks the smallest that fits."
    )
    route: RouteSettings = Field(RouteSettings(), description="How endpoints are published.")
    cluster: ClusterSettings = Field(ClusterSettings(), description="Settings of the Kubernetes target.")

    @model_validator(mode="before")
    @classmethod
    def _apply_target_defaults(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        on_cluster = data.get("target") == "kubernetes"
        section, defaults = ("serving", {"engine": "vllm"}) if on_cluster else ("gate", LOCAL_DEFAULTS)
        given = data.get(section, {})
        return {**data, section: {**defaults, **given}} if isinstance(given, dict) else data

    @field_validator("serving_classes")
    @classmethod
    def _require_unique_class_names(cls, classes: tuple[ServingClass, ...]) -> tuple[ServingClass, ...]:
        if len({each.name for each in classes}) < len(classes):
            raise ValueError("must give each class a name of its own")
        return classes

    @model_validator(mode="after")
    def _validate_cluster_settings(self) -> Self:
        needed = ("namespace", "image", "models_bucket", "rewards_bucket")
        missing = [key for key in needed if key not in self.model_fields_set or getattr(self, key) is None]
        if self.target == "kubernetes" and missing:
            raise ValueError(f"target: kubernetes also needs {', '.join(missing)}")
        if self.route.gateway and self.cluster.mode == "knative":
            raise ValueError("route.gateway needs cluster.mode: standard, since Knative has a gateway of its own")
        if self.spares and self.target == "kubernetes" and self.cluster.mode == "knative":
            raise ValueError("spares needs cluster.mode: standard, since Knative routes only to an engine's own name")
        return self

    @property
    def unused_sections(self) -> set[str]:
        return {"serving_classes", "cluster", "route", "namespace"} if self.target == "local" else set()

    @property
    def is_local(self) -> bool:
        return self.target == "local"

    @property
    def has_gpus(self) -> bool:
        return has_gpu_device() if self.is_local else any(each.gpus for each in self.serving_classes)

    @property
    def updates_have_downtime(self) -> bool:
        return self.target == "kubernetes" and self.cluster.strategy == "recreate"

    def require_cluster(self) -> Self:
        """Returns this platform, or raises if its target is not Kubernetes."""
        if self.target != "kubernetes":
            raise RefusedError(
                "The local target has no platform stack and no Kubernetes objects: `slipway up` makes all that it "
                "needs. This is for a cluster, so give --platform a file that has `target: kubernetes`."
            )
        return self

    def problems_with(self, spec: Spec) -> list[str]:
        """Returns a message for each way in which `spec` exceeds this platform's limits."""
        problems = [
            f"generation_params.{key} is {asked}: this platform allows at most {allowed}"
            for key in ("best_of", "max_input_tokens", "max_output_tokens")
            if (asked := getattr(spec.generation_params, key)) > (allowed := getattr(self.limits, key))
        ]
        problems += self.serving.problems_with(spec.generation_params)
        if self.target == "kubernetes":
            problems += [
                f"{key} is the folder {source}: a cluster builds only from the Hub, so upload it there"
                for key, source in spec.sources.items()
                if is_folder(source)
            ]
        return problems
