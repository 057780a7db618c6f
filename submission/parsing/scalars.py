"""Unquoted scalars, such as None and 1e3, which are text in a text field and a Python value in any other."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from types import UnionType
from typing import Annotated, Any, Self, Union, get_args, get_origin

from pydantic import BaseModel, JsonValue

PYTHON_SCALAR_TAG, YAML_SCALAR_TAG = "!bare", "!word"  # the YAML tags of the two classes below
# Python is slow to read a huge number, and refuses to print one.
MAX_NUMBER_LENGTH = 400
# Excludes inf and nan, which `float` accepts but which are not Python literals.
_NUMBER = re.compile(r"[-+]?[0-9.][\w.+-]*")
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]{1,99})?([eE][-+]?[0-9]{1,3})?")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class PythonScalar:
    """A number or None as Python writes it, with its original text."""

    text: str
    value: int | float | None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises ValueError unless `text` is None or a number."""
        if text == "None":
            return cls(text, None)
        if len(text) <= MAX_NUMBER_LENGTH and _NUMBER.fullmatch(text):
            with suppress(ValueError):
                return cls(text, int(text, 0))
            return cls(text, float(text))
        raise ValueError("not a plain value")


NONE = PythonScalar("None", None)


class YamlScalar(str):
    """Unquoted YAML text, which is a boolean, number or None only in an untyped field such as a template argument."""

    __slots__ = ()

    @staticmethod
    def matches(text: str) -> bool:
        return text.lower() in _BOOLEANS or text == "None" or bool(_JSON_NUMBER.fullmatch(text))

    @property
    def value(self) -> Any:
        return json.loads(self) if _JSON_NUMBER.fullmatch(self) else _BOOLEANS.get(self.lower())


def resolve_scalars(data: Any, annotation: Any = Any) -> Any:
    """Replaces each scalar in `data` with its original text in a text field, and with its value elsewhere."""
    if isinstance(data, PythonScalar):
        return data.text if str in _allowed_types(annotation) else data.value
    if isinstance(data, YamlScalar):
        return data.value if annotation is JsonValue else str(data)
    inner = JsonValue if annotation is JsonValue else Any
    if isinstance(data, list | tuple):
        item_type = next((get_args(kind)[0] for kind in _allowed_types(annotation) if get_origin(kind) is tuple), inner)
        return [resolve_scalars(item, item_type) for item in data]
    if not isinstance(data, dict):
        return data
    kinds = _allowed_types(annotation)
    if model := next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None):
        return _resolve_section(data, model)
    value_type = next((get_args(kind)[1] for kind in kinds if get_origin(kind) is dict), inner)
    return {resolve_scalars(key, str): resolve_scalars(value, value_type) for key, value in data.items()}


def _resolve_section(data: dict[Any, Any], model: type[BaseModel]) -> dict[Any, Any]:
    """Resolves a section's fields. None leaves a text setting unset, since nobody means the region "None"."""
    annotations = {name: field.annotation for name, field in model.model_fields.items()}
    result = {}
    for key, value in data.items():
        annotation = annotations.get(key, Any)
        if value != NONE:
            result[resolve_scalars(key, str)] = resolve_scalars(value, annotation)
        elif _allowed_types(annotation) != [str]:
            result[resolve_scalars(key, str)] = None
    return result


def _allowed_types(annotation: Any) -> list[Any]:
    """Returns the types that an annotation allows, without their constraints."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _allowed_types(arguments[0])
    if origin in (Union, UnionType):
        return [kind for argument in arguments for kind in _allowed_types(argument)]
    return [annotation]
