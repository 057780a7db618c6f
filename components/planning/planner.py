"""Makes a plan from a submission and the stack's last plan: it keeps the pinned commits, and runs preflight."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field

from checks import preflight
from components.planning.engine_planner import EnginePlanner
from components.planning.prompt_defaults import choose_defaults, pinned_formatter
from components.planning.source_facts import FactFinder, SourceCache, profile_for_role, source_and_revision
from stack_state.records import spec_as_deployed
from submission.errors import RefusedError
from submission.facts import ModelFacts, PreflightFindings
from submission.plan import POD_FORMAT, ArtifactPlan, Plan, artifact_digest, stack_prefix
from submission.platform import Platform
from submission.spec import FORMATTER_FIELD, Role, Spec


@dataclass(frozen=True)
class Planner:
    platform: Platform
    # The plan of the last good update.
    previous: Plan | None = None
    token: str | None = None
    update_source: bool = False
    sources: SourceCache = field(default_factory=SourceCache, compare=False)

    def plan(self, spec: Spec, identifier: str, api_key: str | None = None) -> Plan:
        if spec.submission_id not in (None, identifier):
            raise RefusedError(
                f"The file's submission_id is {spec.submission_id}, but the stack is {identifier}. The two must match."
            )
        spec = spec_as_deployed(spec, identifier, self.platform)
        if self.previous and self.previous.spec.developer_uid != spec.developer_uid:
            raise RefusedError(
                f"{identifier} belongs to the developer {self.previous.spec.developer_uid}, and this submission is "
                f"from {spec.developer_uid}. Give it a submission_id of its own, or correct its developer_uid."
            )
        finder = FactFinder(
            spec, self.platform, None if self.update_source else self.previous, self.token, self.sources
        )
        roles: list[Role] = ["model", "reward"] if spec.reward_repo else ["model"]
        facts = {role: self._facts(finder, role) for role in roles}
        defaults = choose_defaults(spec, facts, self.previous)
        artifacts = self._artifacts(finder, defaults.apply(spec), facts)
        draft = Plan(
            submission_id=identifier,
            spec=spec,
            defaults=defaults,
            platform=self.platform,
            model=artifacts["model"],
            reward=artifacts.get("reward"),
            findings=PreflightFindings(memory_bytes=0),
            key_fingerprint=_key_fingerprint(api_key, identifier) if api_key else None,
            pod_format=POD_FORMAT,
        )
        return self._completed(draft, finder)

    def redeployment(self) -> Plan:
        """Returns the previous plan, with a new artifact in place of each that an earlier release built wrongly."""
        previous = self.previous
        assert previous
        finder = FactFinder(previous.spec, self.platform, previous, self.token, self.sources)
        facts = {artifact.role: finder.facts(artifact.role) for artifact in previous.artifacts}
        if all(
            facts[each.role] == each.facts
            or each.digest == artifact_digest(each.source, facts[each.role], each.profile, each.role)
            for each in previous.artifacts
        ):
            return _with_warnings(previous, finder.warnings)
        artifacts = self._artifacts(finder, previous.resolved_spec, facts)
        draft = previous.model_copy(
            update={**artifacts, "base": None, "engine": None, "pinned_config": None, "pod_format": POD_FORMAT}
        )
        return self._completed(draft, finder)

    def _facts(self, finder: FactFinder, role: Role) -> ModelFacts:
        facts = finder.facts(role)
        needs_default = not finder.spec.is_explicit(FORMATTER_FIELD[role]) and not pinned_formatter(role, self.previous)
        return finder.inspect_again(role, facts) if needs_default and facts.has_chat_template is None else facts

    def _artifacts(self, finder: FactFinder, spec: Spec, facts: dict[Role, ModelFacts]) -> dict[str, ArtifactPlan]:
        """Plans each artifact. `spec` must have its defaults resolved."""
        artifacts: dict[str, ArtifactPlan] = {}
        for role, found in facts.items():
            source, profile = source_and_revision(spec, role)[0], profile_for_role(spec, role)
            digest = artifact_digest(source, found, profile, role)
            artifacts[role] = ArtifactPlan(
                role=role,
                source=source,
                profile=profile,
                bucket=self.platform.rewards_bucket if role == "reward" else self.platform.models_bucket,
                prefix=f"{stack_prefix(str(spec.submission_id), role)}{digest}/",
                digest=digest,
                facts=finder.with_template_tried(role, found, getattr(spec, FORMATTER_FIELD[role])),
            )
        return artifacts

    def _completed(self, draft: Plan, finder: FactFinder) -> Plan:
        """Adds the findings and the engine to a draft, whose artifacts lie under the stack's own prefixes."""
        if on_vllm := self._on_vllm_by_default(draft):
            with suppress(RefusedError):  # the embedded engine may still serve it
                return self._completed(on_vllm, finder)
        plan = self._as_released(draft) or EnginePlanner(draft, self.previous, finder.inspect_base).plan()
        return _with_warnings(plan, finder.warnings)

    def _on_vllm_by_default(self, draft: Plan) -> Plan | None:
        """Returns the draft on vLLM, if the platform leaves the choice to Slipway and vLLM has a GPU here.

        A stack that was deployed on the embedded engine stays there.
        """
        serving, was_embedded = draft.platform.serving, self.previous and not self.previous.platform.serving.starts_vllm
        if "engine" in serving.model_fields_set or was_embedded or not preflight.can_run_vllm(serving):
            return None
        serving = serving.model_copy(update={"engine": "vllm"})
        if serving.problems_with(draft.generation_params):
            return None
        return draft.model_copy(update={"platform": draft.platform.model_copy(update={"serving": serving})})

    def _as_released(self, draft: Plan) -> Plan | None:
        """Returns the plan with no engine, if an earlier release deployed it so and the revision is unchanged."""
        if self.previous is None or self.previous.engine:
            return None
        draft = draft.model_copy(update={"format": draft.oldest_format})
        spec, model, reward = draft.resolved_spec, draft.model.facts, draft.reward.facts if draft.reward else None
        if plan := _keep_serving_class(draft, self.previous):
            return plan.model_copy(update={"findings": preflight.with_warnings(plan.findings, spec, model, reward)})
        findings = preflight.check_submission(spec, self.platform, model, reward)
        return _continue_revision(draft.model_copy(update={"findings": findings}), self.previous)


def _with_warnings(plan: Plan, warnings: list[str]) -> Plan:
    together = tuple(dict.fromkeys((*warnings, *plan.findings.warnings)))
    return plan.model_copy(update={"findings": plan.findings.model_copy(update={"warnings": together})})


def _keep_serving_class(draft: Plan, previous: Plan) -> Plan | None:
    """Returns the draft with the previous memory estimate, or None if the revision or the serving classes change."""
    plan = _continue_revision(draft.model_copy(update={"findings": previous.findings}), previous)
    if not (plan and plan.serving_class):
        return None
    before, after = (each.platform.model_dump(include={"serving_classes"}) for each in (previous, plan))
    return plan if before == after else None


def _continue_revision(plan: Plan, previous: Plan) -> Plan | None:
    """Returns `plan` with the previous pod settings if that makes it the same revision, and otherwise None."""
    classes = tuple(
        next(filter(each.is_correction_of, previous.platform.serving_classes), each)
        for each in plan.platform.serving_classes
    )
    platform = plan.platform.model_copy(update={"serving_classes": classes})
    pinned = previous.model_dump(include={"pinned_config", "pod_format"})
    kept = plan.model_copy(update={"platform": platform, **pinned})
    return kept if kept.revision == previous.revision else None


def _key_fingerprint(api_key: str, identifier: str) -> str:
    """Hashes an API key for state and revisions, slowly enough that the key cannot be guessed from it."""
    return hashlib.scrypt(api_key.encode(), salt=identifier.encode(), n=2**14, r=8, p=1, dklen=8).hex()
