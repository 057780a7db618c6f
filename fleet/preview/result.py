"""The result of previewing one submission or channel, and its wording."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from submission.errors import SlipwayError

EffectKind = Literal["teardown", "build", "artifact", "endpoint", "check", "settings", "cleanup", "traffic"]

_MAX_VALUE_LENGTH = 240


@dataclass(frozen=True)
class FieldChange:
    """A field that differs. None stands for a field that is absent."""

    field: str
    before: Any
    after: Any

    def lines(self) -> list[str]:
        """Formats the change as diff lines. Long values are cut around their first difference."""
        values = {"-": self.before, "+": self.after}
        texts = {sign: json.dumps(value, ensure_ascii=False) for sign, value in values.items() if value is not None}
        shared = len(os.path.commonprefix([texts.get("-", ""), texts.get("+", "")]))  # noqa: RUF071 (texts, not paths)
        start = shared - _MAX_VALUE_LENGTH // 4 if shared > _MAX_VALUE_LENGTH // 2 else 0
        return [f"{sign} {self.field}: {_excerpt(text, start)}" for sign, text in texts.items()]


@dataclass(frozen=True)
class Effect:
    """One consequence of a change. Its text never quotes the submission."""

    kind: EffectKind
    text: str
    # The size of what is built or removed.
    size: int = 0


@dataclass(frozen=True)
class OutdatedPin:
    """A pinned commit whose branch has moved on."""

    source: str
    revision: str
    pinned: str
    latest: str

    @property
    def text(self) -> str:
        return f"{self.revision} of {self.source} is now {self.latest[:7]}; the stack stays on {self.pinned[:7]}."


@dataclass
class Preview:
    file: str
    submission_id: str = ""
    # True if no file has this id any more.
    removed: bool = False
    # True if it was compared with its stack. Otherwise `effects` are unknown, and `changes` come from git.
    compared: bool = False
    is_new: bool = False
    changes: list[FieldChange] = field(default_factory=list)
    effects: list[Effect] = field(default_factory=list)
    # What its engine costs, such as "joins engine X: no new GPU".
    cost: str = ""
    # Preflight's summary.
    findings: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    moved: list[OutdatedPin] = field(default_factory=list)
    # Each check that could not be made, with the reason.
    unchecked: list[str] = field(default_factory=list)
    # With --engine, Pulumi's steps on real resources: the operation, the type's last word and the name.
    steps: list[tuple[str, str, str]] = field(default_factory=list)
    error: SlipwayError | None = None
    # The ids or files that replace a removed submission, which is torn down only after one has passed its check.
    replaced_by: list[str] = field(default_factory=list)
    # The reason why the stack of a removed file is kept.
    kept: str = ""
    # A channel's shares before and after.
    shares: tuple[dict[str, float], dict[str, float]] | None = None

    @property
    def may_change(self) -> bool:
        return bool(self.effects or self.steps) or not self.compared

    @property
    def outcome(self) -> str:
        if self.error:
            return "refused" if self.error.exit_code == 2 else "failed"
        if self.removed and not self.kept:
            return "teardown"
        if not self.compared:
            return "not compared"
        return "no changes" if not self.may_change else "new" if self.is_new else "update"

    @property
    def consequence(self) -> str:
        """A sentence that says what the change will cause. It is empty if that is not known."""
        texts = [effect.text for effect in self.effects]
        if self.error or not (self.compared or texts):
            return ""
        if not texts and self.removed:
            return "Nothing: its stack did not come from this file." if self.kept else "Nothing: it has no stack."
        if not texts:
            return "Pulumi's steps below." if self.steps else "Nothing."
        if [effect.kind for effect in self.effects] == ["check"]:
            return f"Only {texts[0]}."
        joined = "; ".join(texts) + (", only after its successor has passed the check" if self.replaced_by else "")
        return f"{joined[0].upper()}{joined[1:]}."

    def document(self) -> dict[str, Any]:
        return {
            "file": self.file,
            "submission_id": self.submission_id or None,
            "outcome": self.outcome,
            "changes": [vars(change) for change in self.changes],
            "effects": [vars(effect) for effect in self.effects],
            "cost": self.cost or None,
            "replaced_by": self.replaced_by,
            "findings": self.findings,
            "warnings": self.warnings,
            "moved": [vars(moved) for moved in self.moved],
            "unchecked": self.unchecked,
            "steps": self.steps,
            **({"shares": dict(zip(("before", "after"), self.shares, strict=True))} if self.shares else {}),
            **(self.error.as_json() if self.error else dict.fromkeys(("error", "code", "retryable"))),
        }


def differences(before: dict[str, Any], after: dict[str, Any]) -> list[FieldChange]:
    old, new = dict(_flatten(before)), dict(_flatten(after))
    return [FieldChange(name, old.get(name), new.get(name)) for name in new | old if old.get(name) != new.get(name)]


def _flatten(document: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in document.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) and "name" in item for item in value):
            value = {item["name"]: item for item in value}
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _excerpt(text: str, start: int) -> str:
    if len(text) <= _MAX_VALUE_LENGTH:
        return text
    end = start + _MAX_VALUE_LENGTH
    return f"{'…' if start else ''}{text[start:end]}{'…' if end < len(text) else ''}"
