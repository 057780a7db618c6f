"""The defaults that depend on the model: the formatters and the stop words. A stack keeps them across updates."""

from typing import Self

from submission.base_model import FrozenModel, omitted_if
from submission.spec import Formatter, GenerationParams, Spec


class PromptDefaults(FrozenModel):
    """The value chosen for each field that a submission omitted. The fields that it did give are None here."""

    formatter: Formatter | None = omitted_if(None)
    reward_formatter: Formatter | None = omitted_if(None)
    stopping_words: tuple[str, ...] | None = omitted_if(None)

    @classmethod
    def inferred_from(cls, stored: Spec) -> Self:
        """Infers them from an earlier release's spec, which has every field: a default value counts as omitted."""
        words = stored.generation_params.stopping_words
        return cls(
            formatter=Formatter() if stored.formatter == Formatter() else None,
            reward_formatter=Formatter() if stored.reward_formatter == Formatter() else None,
            stopping_words=words if words == GenerationParams().stopping_words else None,
        )

    def apply(self, spec: Spec) -> Spec:
        update: dict[str, object] = {name: value for name, value in self if value is not None}
        if (words := update.pop("stopping_words", None)) is not None:
            update["generation_params"] = spec.generation_params.model_copy(update={"stopping_words": words})
        return spec.model_copy(update=update)
