"""The pydantic base class of Slipway's documents, and number types that reject booleans."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class FrozenModel(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=(), defer_build=True
    )


def omitted_if(default: Any, description: str | None = None, **rules: Any) -> Any:
    """Returns a field that is not serialized while it has its default, so that adding it changes no stored document."""
    return Field(default, description=description, exclude_if=lambda value: value == default, **rules)


def _reject_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


Integer = Annotated[int, BeforeValidator(_reject_boolean)]
Number = Annotated[float, BeforeValidator(_reject_boolean)]
