"""From a submission and the stack's last record to a plan: pins, preflight and the rules on what may change."""

import hashlib
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from checks import preflight
from storage.cache import cache_folder
from submission.errors import RefusedError
from submission.facts import Findings, ModelFacts
from submission.plan import PLAIN_PLAN_FORMAT, PLAN_FORMAT, POD_FORMAT, ArtifactPlan, Plan, build_digest, stack_prefix
from submission.platform import Limits, Platform
from submission.reading import completed
from submission.spec import Profile, Role, Spec

_Answer = TypeVar("_Answer")
_NO_BASE = (None, "main")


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
        base: tuple[str | None, str] = _NO_BASE,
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
class Planner:
    platform: Platform
    # The plan of the last good update.
    previous: Plan | None = None
    token: str | None = None
    update_source: bool = False
    sources: Sources = field(default_factory=Sources, compare=False)

    def plan(self, spec: Spec, identifier: str, api_key: str | None = None) -> Plan:
        if spec.submission_id not in (None, identifier):
            raise RefusedError(
                f"The file's submission_id is {spec.submission_id}, but the stack is {identifier}. Make them one."
            )
        spec = as_deployed(spec, identifier, self.platform)
        if self.previous and self.previous.spec.developer_uid != spec.developer_uid:
            raise RefusedError(
                f"{identifier} belongs to the developer {self.previous.spec.developer_uid}, and this submission is "
                f"from {spec.developer_uid}. Give it a submission_id of its own, or correct its developer_uid."
            )
        model = self._artifact(identifier, spec, "model", spec.profile)
        reward = self._artifact(identifier, spec, "reward", "none") if spec.reward_repo else None
        is_plain = not any(each.facts.template or each.facts.base_commit for each in (model, reward) if each)
        is_plain &= (spec.generation_params.repetition_penalty, spec.generation_params.min_tokens) == (1, 0)
        draft = Plan(
            format=PLAIN_PLAN_FORMAT if is_plain else PLAN_FORMAT,
            submission_id=identifier,
            spec=spec,
            platform=self.platform,
            model=model,
            reward=reward,
            findings=Findings(memory_bytes=0),
            key_fingerprint=_fingerprint(api_key, identifier) if api_key else None,
            pod_format=POD_FORMAT,
        )
        if self.previous and (serving := _still_in_its_class(draft, self.previous)):
            return serving
        findings = preflight.judge(spec, self.platform, model.facts, reward.facts if reward else None)
        plan = draft.model_copy(update={"findings": findings})
        return (self.previous and _continued(plan, self.previous)) or plan

    def _artifact(self, identifier: str, spec: Spec, role: Role, profile: Profile) -> ArtifactPlan:
        facts = self._with_template_tried(spec, role, self._facts(spec, role, profile))
        digest = build_digest(facts.commit, profile, role, facts.base_commit)
        return ArtifactPlan(
            role=role,
            source=source_of(spec, role)[0],
            profile=profile,
            bucket=self.platform.rewards_bucket if role == "reward" else self.platform.models_bucket,
            prefix=f"{stack_prefix(identifier, role)}{digest}/",
            digest=digest,
            facts=facts,
        )

    def _facts(self, spec: Spec, role: Role, profile: Profile) -> ModelFacts:
        source, revision = source_of(spec, role)
        pinned = self._pinned(spec, role)
        base = base_of(spec) if role == "model" else _NO_BASE
        if pinned and self.previous and (role == "reward" or base == base_of(self.previous.spec)):
            if pinned.profile == profile:
                return pinned.facts
            base = pinned.facts.base_repo, pinned.facts.base_commit or "main"
        limits = self.platform.limits
        if role == "reward" and (default := self.platform.default_reward) and default.repo == source:
            limits = limits.model_copy(update={"private_repos": (source,)})  # the operator chose this one
        commit = pinned.facts.commit if pinned else self.sources.resolve(source, revision, self.token, limits)
        return self.sources.inspect(source, commit, profile, role, self.token, limits, base)

    def _with_template_tried(self, spec: Spec, role: Role, facts: ModelFacts) -> ModelFacts:
        formatter, trial = spec.reward_formatter if role == "reward" else spec.formatter, None
        if formatter.chat_template:
            source, cache = source_of(spec, role)[0], cache_folder() / "preflight"
            arguments = formatter.chat_template_kwargs
            trial = preflight.try_chat_template(source, facts, arguments, role=role, token=self.token, cache=cache)
        return facts if trial == facts.template else facts.model_copy(update={"template": trial})

    def _pinned(self, spec: Spec, role: Role) -> ArtifactPlan | None:
        if self.previous is None or self.update_source or source_of(self.previous.spec, role) != source_of(spec, role):
            return None
        return self.previous.reward if role == "reward" else self.previous.model


def _still_in_its_class(draft: Plan, previous: Plan) -> Plan | None:
    """Pods that have served outweigh an estimate: they are not judged again until they or the classes change."""
    plan = _continued(draft.model_copy(update={"findings": previous.findings}), previous)
    if plan and plan.serving_class and plan.platform.serving_classes == previous.platform.serving_classes:
        return plan
    return None


def _continued(plan: Plan, previous: Plan) -> Plan | None:
    """`plan` in the terms of the previous revision, if its pods are that revision's."""
    classes = tuple(
        next(filter(each.corrects, previous.platform.serving_classes), each) for each in plan.platform.serving_classes
    )
    platform = plan.platform.model_copy(update={"serving_classes": classes})
    pinned = previous.model_dump(include={"pinned_config", "pod_format"})
    kept = plan.model_copy(update={"platform": platform, **pinned})
    return kept if kept.revision == previous.revision else None


def as_deployed(spec: Spec, identifier: str, platform: Platform) -> Spec:
    """With its derived fields, and the platform's reward model if it names none."""
    spec, default = completed(spec, identifier), platform.default_reward
    if spec.reward_repo or default is None:
        return spec
    update: dict[str, object] = {"reward_repo": default.repo, "reward_revision": default.revision}
    if default.formatter and "reward_formatter" not in spec.model_fields_set:
        update["reward_formatter"] = default.formatter
    return spec.model_copy(update=update)


def source_of(spec: Spec, role: Role) -> tuple[str, str]:
    """The repo and the revision as the submission names them."""
    return (
        (spec.reward_repo or "", spec.reward_revision) if role == "reward" else (spec.model_repo, spec.model_revision)
    )


def base_of(spec: Spec) -> tuple[str | None, str]:
    return spec.base_repo, spec.base_revision


def _fingerprint(api_key: str, identifier: str) -> str:
    """Tells keys apart in state and revisions, and is too slow to guess a key by."""
    return hashlib.scrypt(api_key.encode(), salt=identifier.encode(), n=2**14, r=8, p=1, dklen=8).hex()
