"""Unquoted words, such as None and 1e3, that are text in one field and a Python value in another."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from types import UnionType
from typing import Annotated, Any, Self, Union, get_args, get_origin

from pydantic import BaseModel, JsonValue

BARE_TAG, WORD_TAG = "!bare", "!word"
# Python is slow to read a huge number, and refuses to print one.
LONGEST_NUMBER = 400
# Keeps out inf and nan, which are names to Python.
_NUMBER = re.compile(r"[-+]?[0-9.][\w.+-]*")
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]{1,99})?([eE][-+]?[0-9]{1,3})?")
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Bare:
    text: str
    value: int | float | None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises ValueError unless `text` is None or a number."""
        if text == "None":
            return cls(text, None)
        if len(text) <= LONGEST_NUMBER and _NUMBER.fullmatch(text):
            with suppress(ValueError):
                return cls(text, int(text, 0))
            return cls(text, float(text))
        raise ValueError("not a plain value")


NONE = Bare("None", None)


class Word(str):
    """Unquoted text that is something else in a field of no particular type, such as a chat template's argument."""

    __slots__ = ()

    @staticmethod
    def matches(text: str) -> bool:
        return text.lower() in _SWITCHES or text == "None" or bool(_JSON_NUMBER.fullmatch(text))

    @property
    def value(self) -> Any:
        return json.loads(self) if _JSON_NUMBER.fullmatch(self) else _SWITCHES.get(self.lower())


def interpret(data: Any, annotation: Any = Any) -> Any:
    """`data` with each Bare as its field takes it: the typed text in a text field, and Python's value elsewhere."""
    if isinstance(data, Bare):
        return data.text if str in _alternatives(annotation) else data.value
    if isinstance(data, Word):
        return data.value if annotation is JsonValue else str(data)
    inner = JsonValue if annotation is JsonValue else Any
    if isinstance(data, list | tuple):
        item_type = next((get_args(kind)[0] for kind in _alternatives(annotation) if get_origin(kind) is tuple), inner)
        return [interpret(item, item_type) for item in data]
    if not isinstance(data, dict):
        return data
    kinds = _alternatives(annotation)
    if model := next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None):
        return _interpret_settings(data, model)
    value_type = next((get_args(kind)[1] for kind in kinds if get_origin(kind) is dict), inner)
    return {interpret(key, str): interpret(value, value_type) for key, value in data.items()}


def _interpret_settings(data: dict[Any, Any], model: type[BaseModel]) -> dict[Any, Any]:
    """None leaves a named setting of text unset: nobody wants the region or the template "None"."""
    annotations = {name: field.annotation for name, field in model.model_fields.items()}
    result = {}
    for key, value in data.items():
        annotation = annotations.get(key, Any)
        if value != NONE:
            result[interpret(key, str)] = interpret(value, annotation)
        elif _alternatives(annotation) != [str]:
            result[interpret(key, str)] = None
    return result


def _alternatives(annotation: Any) -> list[Any]:
    """The types that an annotation allows, without their constraints."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _alternatives(arguments[0])
    if origin in (Union, UnionType):
        return [kind for argument in arguments for kind in _alternatives(argument)]
    return [annotation]
