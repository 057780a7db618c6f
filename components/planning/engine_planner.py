"""Puts a plan on shared artifacts and a shared engine, and decides whether its LoRA is served unmerged."""

from collections.abc import Callable
from dataclasses import dataclass

from checks.preflight import EngineSize, EngineSizer, FitFinder, adapter_obstacle, check_submission, with_warnings
from submission.errors import RefusedError
from submission.facts import ModelFacts
from submission.plan import ArtifactPlan, Plan


@dataclass(frozen=True)
class EnginePlanner:
    # A plan without an engine or findings, in which a LoRA is merged.
    draft: Plan
    previous: Plan | None
    # Returns the facts of a LoRA's base as a submission of that base would have them.
    inspect_base: Callable[[ModelFacts], ModelFacts]

    def plan(self) -> Plan:
        draft = self.draft
        merged = draft.model_copy(
            update={"model": draft.model.as_shared(), "reward": draft.reward and draft.reward.as_shared()}
        )
        reason = self._merge_reason() if draft.model.facts.base_commit else None
        if draft.model.facts.base_commit and not reason:
            base = self._base()
            unmerged = base and merged.model_copy(update={"model": draft.model.as_shared(unmerged=True), "base": base})
            if unmerged and (plan := self._with_engine(unmerged)):
                return plan
            reason = (
                "no serving class has room for its base and adapters" if base else "its base cannot be served alone"
            )
        plan = self._with_engine(merged)
        assert plan
        return plan.model_copy(update={"findings": plan.findings.model_copy(update={"merge_reason": reason})})

    def _merge_reason(self) -> str | None:
        model, platform, previous = self.draft.model, self.draft.platform, self.previous
        adapter, limits = model.facts.adapter, platform.engines
        if previous and previous.model.digest == model.digest:  # a change of form would rebuild it, and alter replies
            return previous.findings.merge_reason or "it was first deployed so, and stays so until its commit changes"
        if adapter is None:
            return model.facts.merge_reason or "its commit was pinned before LoRAs were served unmerged"
        if obstacle := adapter_obstacle(platform, model.profile):
            return obstacle
        if adapter.rank > limits.max_adapter_rank:
            return f"its rank of {adapter.rank} is above engines.max_adapter_rank ({limits.max_adapter_rank})"
        if adapter.artifact_bytes > limits.max_adapter_bytes:
            return f"it is larger than a quarter of engines.adapter_memory_mib ({limits.adapter_memory_mib:,})"
        return None

    def _base(self) -> ArtifactPlan | None:
        model, pinned = self.draft.model, self.previous and self.previous.base
        wanted = (model.facts.base_repo, model.facts.base_commit, model.profile)
        if pinned and (pinned.source, pinned.facts.commit, pinned.profile) == wanted:
            return pinned
        try:
            facts = self.inspect_base(model.facts)
        except RefusedError:
            return None
        return model.model_copy(update={"source": model.facts.base_repo, "facts": facts}).as_shared()

    def _with_engine(self, plan: Plan) -> Plan | None:
        """Adds the findings and the engine. A stack stays on its engine for as long as that can serve it."""
        spec, reward = plan.resolved_spec, plan.reward.facts if plan.reward else None
        finder = FitFinder(spec, plan.platform, plan.weights.facts, reward)
        sizer = EngineSizer(finder, plan.adapter.artifact_bytes if plan.adapter else 0)
        kept = self._on_previous_engine(plan, sizer)
        if kept and self.previous and kept.serving_class and kept.revision == self.previous.revision:
            # What is already serving is not refused by a later estimate of its memory.
            return kept.model_copy(update={"findings": with_warnings(kept.findings, spec, plan.model.facts, reward)})
        findings = check_submission(spec, plan.platform, plan.model.facts, reward)
        size = EngineSize(kept.findings.serving_class, kept.engine.config) if kept and kept.engine else None
        if not (size and sizer.fits(size)) and not (size := sizer.choose(findings.serving_class)):
            return None
        findings = findings.model_copy(update={"serving_class": size.serving_class})
        return plan.model_copy(update={"findings": findings}).with_engine(size.config, sizer.gpu_need(size))

    def _on_previous_engine(self, plan: Plan, sizer: EngineSizer) -> Plan | None:
        """Returns the plan with the previous findings and engine, if its weights and settings still lead to that."""
        if not (self.previous and (engine := self.previous.engine)):
            return None
        plan, old = plan.model_copy(update={"findings": self.previous.findings}), engine.config
        configs = (sizer.config(old.context, old.reward_row_tokens, mib) for mib in sizer.adapter_allowances())
        sizes = old.model_dump(include={"reward_batch_tokens", "max_sequences"})
        plans = (plan.with_engine(config.model_copy(update=sizes)) for config in configs)
        return next((each for each in plans if each.engine and each.engine.digest == engine.digest), None)
