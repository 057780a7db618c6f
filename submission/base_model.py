"""The base of every typed document, and the number types that users write."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Model(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=(), defer_build=True
    )


def omitted_if(default: Any, description: str | None = None, **rules: Any) -> Any:
    """A field that is not written while it has its default, so that documents which do not use it stay as they were."""
    return Field(default, description=description, exclude_if=lambda value: value == default, **rules)


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


Whole = Annotated[int, BeforeValidator(_not_boolean)]
Real = Annotated[float, BeforeValidator(_not_boolean)]
