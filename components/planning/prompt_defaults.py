"""Chooses the formatters and stop words that a submission leaves out. A deployed stack keeps the ones it has."""

from collections.abc import Mapping

from submission.facts import ModelFacts
from submission.plan import Plan
from submission.prompt_defaults import PromptDefaults
from submission.spec import FORMATTER_FIELD, Formatter, Role, Spec, default_formatter, default_stopping_words


def choose_defaults(spec: Spec, facts: Mapping[Role, ModelFacts], previous: Plan | None) -> PromptDefaults:
    formatters = {role: _formatter(spec, role, each, previous) for role, each in facts.items()}
    if previous and not (previous.reward or "reward" in facts):
        # An earlier release recorded one even with no reward model, and dropping it would show as a change.
        pinned = _pinned(previous).reward_formatter
        is_replaced = spec.is_explicit("reward_formatter") and spec.reward_formatter != pinned
        formatters["reward"] = None if is_replaced else pinned
    formatter = formatters["model"] or spec.formatter
    return PromptDefaults(
        formatter=formatters["model"],
        reward_formatter=formatters.get("reward"),
        stopping_words=_stopping_words(spec, formatter, previous),
    )


def pinned_formatter(role: Role, previous: Plan | None) -> Formatter | None:
    if previous is None or (role == "reward" and previous.reward is None):
        return None
    return _pinned(previous).formatter if role == "model" else _pinned(previous).reward_formatter


def _pinned(previous: Plan) -> PromptDefaults:
    return previous.defaults or PromptDefaults.inferred_from(previous.spec)


def _formatter(spec: Spec, role: Role, facts: ModelFacts, previous: Plan | None) -> Formatter | None:
    field, pinned = FORMATTER_FIELD[role], pinned_formatter(role, previous)
    if spec.is_explicit(field):
        # A file that only spells the pinned value out, as one written from the record does, leaves the pin in place.
        return pinned if pinned == getattr(spec, field) else None
    default = default_formatter(bool(facts.has_chat_template))
    if previous is None or pinned is None or pinned.chat_template:
        return default
    before = next(artifact for artifact in previous.artifacts if artifact.role == role)
    # The pinned formatter stood in for a chat template that the model lacked, and the file now names another model.
    was_a_fallback = before.facts.has_chat_template is False and before.source != spec.source(role)[0]
    return default if was_a_fallback else pinned


def _stopping_words(spec: Spec, formatter: Formatter, previous: Plan | None) -> tuple[str, ...] | None:
    """Returns the stop words to pin. Switching to or from the model's chat template drops the old ones."""
    is_same_kind = previous and previous.resolved_spec.formatter.chat_template == formatter.chat_template
    pinned = _pinned(previous).stopping_words if previous and is_same_kind else None
    if spec.is_explicit("stopping_words"):
        return pinned if pinned == spec.generation_params.stopping_words else None
    return default_stopping_words(formatter) if pinned is None else pinned
