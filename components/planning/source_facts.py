"""Finds the `ModelFacts` of a submission's models: by inspecting them, or in the stack's last plan (its pins)."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from checks import preflight
from storage.cache import cache_folder
from submission.errors import GatedRepoError, HiddenRepoError, RefusedError, SlipwayError
from submission.facts import ModelFacts
from submission.plan import BUILDER_VERSION, ArtifactPlan, Plan
from submission.platform import Limits, Platform
from submission.sources import UnavailableError, split_subfolder
from submission.spec import BASE_PREFIX, ROLE_NAME, Formatter, Profile, Role, Spec

_Result = TypeVar("_Result")


class SourceCache:
    """Resolves and inspects each source once, however many submissions or threads ask for it."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Future[Any]] = {}
        self._lock = threading.Lock()

    def resolve(self, source: str, revision: str, token: str | None, limits: Limits | None = None) -> str:
        return self.call(preflight.resolve_commit, source, revision, token, limits)

    def call(self, function: Callable[..., _Result], *arguments: Hashable, **options: Hashable) -> _Result:
        own: Future[Any] = Future()
        with self._lock:
            future = self._results.setdefault((function, *arguments, *options.values()), own)
        if future is own:
            try:
                own.set_result(function(*arguments, **options))
            except BaseException as error:
                own.set_exception(error)
        return cast(_Result, future.result())


@dataclass(frozen=True)
class FactFinder:
    spec: Spec
    platform: Platform
    # The plan whose commits are kept.
    pins: Plan | None
    token: str | None
    sources: SourceCache
    # The warnings that a review of pinned facts adds to the plan.
    warnings: list[str] = field(default_factory=list)

    def facts(self, role: Role) -> ModelFacts:
        source, revision = source_and_revision(self.spec, role)
        profile, base = profile_for_role(self.spec, role), self.spec.source(BASE_PREFIX[role])
        pinned = self.pins and (self.pins.reward if role == "reward" else self.pins.model)
        if not (self.pins and pinned) or source_and_revision(self.pins.spec, role) != (source, revision):
            return self._inspect(role, self.sources.resolve(source, revision, self.token, self._limits(role)), base)
        if base != self.pins.spec.source(BASE_PREFIX[role]):
            return self._inspect(role, pinned.facts.commit, base)
        return self._review(pinned) if pinned.profile == profile else self.inspect_again(role, pinned.facts)

    def inspect_again(self, role: Role, old: ModelFacts) -> ModelFacts:
        """Returns today's facts of the same commits."""
        facts = self._inspect(role, old.commit, (old.base_repo, old.base_commit or "main"))
        return facts.model_copy(update={"base_revision": old.base_revision}) if old.base_commit else facts

    def inspect_base(self, adapter: ModelFacts) -> ModelFacts:
        """Returns the facts of a chat model's base, with the submission's profile."""
        assert adapter.base_repo and adapter.base_commit
        return self._inspect("model", adapter.base_commit, (None, "main"), adapter.base_repo)

    def with_template_tried(self, role: Role, facts: ModelFacts, formatter: Formatter) -> ModelFacts:
        trial = None
        if formatter.chat_template:
            source, cache = source_and_revision(self.spec, role)[0], cache_folder() / "preflight"
            arguments = formatter.chat_template_kwargs
            trial = preflight.try_chat_template(source, facts, arguments, role=role, token=self.token, cache=cache)
        return facts if trial == facts.template else facts.model_copy(update={"template": trial})

    def _review(self, pinned: ArtifactPlan) -> ModelFacts:
        """Keeps the facts of an artifact that an earlier release built, unless today's would have other weights."""
        old, name = pinned.facts, ROLE_NAME[pinned.role]
        if old.builder_version >= BUILDER_VERSION:
            return old
        try:
            new = self.inspect_again(pinned.role, old)
        except SlipwayError as error:
            if self._rejects_its_adapter(pinned, error):
                raise RefusedError(
                    f"An earlier release of Slipway built the {name} wrongly, and it cannot be rebuilt. {error}"
                ) from None
            self.warnings.append(
                f"The {name}'s artifact is kept, but whether an earlier release of Slipway built it rightly could "
                f"not be checked. {error}"
            )
            return old
        if new.merge_version == old.merge_version and bool(new.base_commit) == bool(old.base_commit):
            return old.model_copy(update=new.model_dump(include={"builder_version", "has_chat_template"}))
        self.warnings.append(
            f"An earlier release of Slipway built the {name} wrongly, so it differs from the one that was uploaded. "
            "Its artifact is rebuilt from the pinned commit, and replies will change."
        )
        return new

    def _rejects_its_adapter(self, pinned: ArtifactPlan, error: SlipwayError) -> bool:
        """Returns whether `error` refuses a LoRA. Unlike any other error, that proves the earlier build wrong."""
        is_unreachable = isinstance(error, GatedRepoError | HiddenRepoError | UnavailableError)
        if is_unreachable or not isinstance(error, RefusedError):
            return False
        return bool(pinned.facts.base_commit) or preflight.holds_adapter(pinned.source, pinned.facts.commit, self.token)

    def _inspect(self, role: Role, commit: str, base: tuple[str | None, str], source: str | None = None) -> ModelFacts:
        source, profile = source or source_and_revision(self.spec, role)[0], profile_for_role(self.spec, role)
        options = {"profile": profile, "role": role, "limits": self._limits(role), "token": self.token}
        options |= {"base": base[0], "base_revision": base[1]}
        return self.sources.call(preflight.inspect_model, source, commit, **options, cache=cache_folder() / "preflight")

    def _limits(self, role: Role) -> Limits:
        """Returns the platform's limits, widened so that its own default reward model may be private."""
        limits, default = self.platform.limits, self.platform.default_reward
        if role == "model" or default is None or default.repo != source_and_revision(self.spec, role)[0]:
            return limits
        return limits.model_copy(update={"private_repos": (*limits.private_repos, split_subfolder(default.repo)[0])})


def source_and_revision(spec: Spec, role: Role) -> tuple[str, str]:
    """Returns the source and the revision as the submission names them."""
    source, revision = spec.source(role)
    return source or "", revision


def profile_for_role(spec: Spec, role: Role) -> Profile:
    return "none" if role == "reward" else spec.profile
