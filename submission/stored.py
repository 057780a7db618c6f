"""Loaders that skip validation, for documents that an earlier or a later release stored.

A stored document was valid when it was written. A rule that is tightened later must not keep a stack from being listed,
updated or destroyed.
"""

import json
import types
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, PlainValidator

_Document = TypeVar("_Document", bound=BaseModel)


def restore(model: type[_Document], stored: str | Mapping[str, Any], *, without_none: bool = False) -> _Document:
    """Builds `model` without validation. Unknown fields are ignored, and missing ones take their defaults.

    `without_none` is for a document from which Pulumi has dropped the fields that were None.
    """
    data = json.loads(stored) if isinstance(stored, str) else stored
    values = {
        name: _coerce(field.annotation, data.get(name), without_none)
        for name, field in model.model_fields.items()
        if name in data or (without_none and types.NoneType in get_args(field.annotation))
    }
    return model.model_construct(**values)


def skip_validation(model: type[BaseModel]) -> PlainValidator:
    """Returns a validator that only calls `restore`, for a field that holds a stored document."""
    return PlainValidator(lambda stored: stored if isinstance(stored, model) else restore(model, stored))


def _coerce(annotation: Any, value: Any, without_none: bool) -> Any:
    """Converts `value` to the type that validation would give it. A value of another shape is returned unchanged."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, Union, types.UnionType):
        return _coerce(arguments[0], value, without_none)
    if origin in (tuple, list) and isinstance(value, list):
        return origin(_coerce(arguments[0], item, without_none) for item in value)
    if origin is dict and isinstance(value, dict):
        return {key: _coerce(arguments[1], item, without_none) for key, item in value.items()}
    if isinstance(value, dict) and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return restore(annotation, value, without_none=without_none)
    if annotation in (int, float) and type(value) in (int, float) and annotation(value) == value:
        return annotation(value)
    return value
