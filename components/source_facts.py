"""The facts of a submission's sources: resolved anew, pinned by its stack, or reviewed after an upgrade."""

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

_Answer = TypeVar("_Answer")


class Sources:
    """Asks each question about a source once, however many submissions share it, also from several threads."""

    def __init__(self) -> None:
        self._answers: dict[Hashable, Future[Any]] = {}
        self._lock = threading.Lock()

    def resolve(self, source: str, revision: str, token: str | None, limits: Limits | None = None) -> str:
        return self._once(preflight.resolve, source, revision, token, limits)

    def inspect(
        self,
        source: str,
        commit: str,
        profile: Profile,
        role: Role,
        token: str | None,
        limits: Limits,
        base: tuple[str | None, str],
    ) -> ModelFacts:
        options = {"profile": profile, "role": role, "limits": limits, "token": token}
        options |= {"base": base[0], "base_revision": base[1]}
        return self._once(preflight.inspect, source, commit, **options, cache=cache_folder() / "preflight")

    def _once(self, ask: Callable[..., _Answer], *arguments: Hashable, **options: Hashable) -> _Answer:
        mine: Future[Any] = Future()
        with self._lock:
            answer = self._answers.setdefault((ask, *arguments, *options.values()), mine)
        if answer is mine:
            try:
                mine.set_result(ask(*arguments, **options))
            except BaseException as error:
                mine.set_exception(error)
        return cast(_Answer, answer.result())


@dataclass(frozen=True)
class SourceFacts:
    """Finds the facts for one plan."""

    spec: Spec
    platform: Platform
    # The plan whose commits are kept.
    pins: Plan | None
    token: str | None
    sources: Sources
    # What a review of pinned facts has found, for the plan's warnings.
    warnings: list[str] = field(default_factory=list)

    def of(self, role: Role) -> ModelFacts:
        source, revision = source_of(self.spec, role)
        profile, base = profile_of(self.spec, role), self.spec.source(BASE_PREFIX[role])
        pinned = self.pins and (self.pins.reward if role == "reward" else self.pins.model)
        if not (self.pins and pinned) or source_of(self.pins.spec, role) != (source, revision):
            return self._inspect(role, self.sources.resolve(source, revision, self.token, self._limits(role)), base)
        if base != self.pins.spec.source(BASE_PREFIX[role]):
            return self._inspect(role, pinned.facts.commit, base)
        return self._reviewed(pinned) if pinned.profile == profile else self.inspect_again(role, pinned.facts)

    def inspect_again(self, role: Role, old: ModelFacts) -> ModelFacts:
        """Returns today's facts of the same commits."""
        facts = self._inspect(role, old.commit, (old.base_repo, old.base_commit or "main"))
        return facts.model_copy(update={"base_revision": old.base_revision}) if old.base_commit else facts

    def with_template_tried(self, role: Role, facts: ModelFacts, formatter: Formatter) -> ModelFacts:
        trial = None
        if formatter.chat_template:
            source, cache = source_of(self.spec, role)[0], cache_folder() / "preflight"
            arguments = formatter.chat_template_kwargs
            trial = preflight.try_chat_template(source, facts, arguments, role=role, token=self.token, cache=cache)
        return facts if trial == facts.template else facts.model_copy(update={"template": trial})

    def _reviewed(self, pinned: ArtifactPlan) -> ModelFacts:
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
        """A source that is out of reach, or a whole model that a newer rule refuses, shows nothing about the build."""
        if not isinstance(error, RefusedError) or isinstance(
            error, GatedRepoError | HiddenRepoError | UnavailableError
        ):
            return False
        return bool(pinned.facts.base_commit) or preflight.holds_adapter(pinned.source, pinned.facts.commit, self.token)

    def _inspect(self, role: Role, commit: str, base: tuple[str | None, str]) -> ModelFacts:
        source, profile = source_of(self.spec, role)[0], profile_of(self.spec, role)
        return self.sources.inspect(source, commit, profile, role, self.token, self._limits(role), base)

    def _limits(self, role: Role) -> Limits:
        """The operator's own reward model may be private."""
        limits, default = self.platform.limits, self.platform.default_reward
        if role == "model" or default is None or default.repo != source_of(self.spec, role)[0]:
            return limits
        return limits.model_copy(update={"private_repos": (*limits.private_repos, split_subfolder(default.repo)[0])})


def source_of(spec: Spec, role: Role) -> tuple[str, str]:
    """Returns the source and the revision as the submission names them."""
    source, revision = spec.source(role)
    return source or "", revision


def profile_of(spec: Spec, role: Role) -> Profile:
    return "none" if role == "reward" else spec.profile
