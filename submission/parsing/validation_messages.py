"""Turns pydantic's validation errors into messages that name the field, its value and the rule."""

import reprlib
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError

from submission.escaping import escaped
from submission.parsing.synonyms import suggest_setting

MAX_PROBLEMS = 50

_short = reprlib.Repr()
_short.maxstring, _short.maxlevel = 80, 2

_RULES = {
    "missing": "is required",
    "model_type": "must be a section of `key: value` fields",
    "dict_type": "must be `key: value` pairs, such as {a: 1, b: 2}",
    "tuple_type": "must be a list, such as [a, b]",
    "string_type": "must be text",
    "string_unicode": "must be valid Unicode text",
    "float_parsing": "must be a number, such as 0.7",
    "int_parsing": "must be a whole number, in digits only",
    "int_from_float": "must be a whole number",
    "bool_parsing": "must be true or false",
}


def closest_match(key: str, fields: Sequence[str], cutoff: float = 0.6) -> str | None:
    return next(iter(get_close_matches(key[:100].lower().replace("-", "_"), fields, 1, cutoff)), None)


def describe_errors(error: ValidationError, model: type[BaseModel]) -> list[str]:
    details = error.errors()
    # A list whose item is wrong is also reported as too short, which would only mislead.
    ancestors = {detail["loc"][:length] for detail in details for length in range(len(detail["loc"]))}
    return [
        _describe_error(dict(detail), model)
        for detail in details[: 2 * MAX_PROBLEMS]
        if not (detail["type"] == "too_short" and detail["loc"] in ancestors)
    ]


def _describe_error(detail: dict[str, Any], model: type[BaseModel]) -> str:
    location = [part for part in detail["loc"] if part != "[key]"]
    field = escaped("".join(f"[{p}]" if isinstance(p, int) else f".{p:.100}" for p in location).lstrip("."))
    if detail["type"] == "extra_forbidden":
        key, known = str(location[-1]), _fields_at(model, location[:-1])
        synonym = (suggest_setting(key) or "").rpartition(".")[2]
        # One penalty must not be suggested as the spelling of another.
        guess = synonym if synonym in known else closest_match(key, known, 0.85 if key.endswith("penalty") else 0.6)
        return f"{field} is not a field: " + (f"did you mean {guess}?" if guess else f"there are {', '.join(known)}")
    rule = _RULES.get(detail["type"]) or detail["msg"].removeprefix("Value error, ")
    for opening in ("Input should", "String should", "Tuple should"):
        rule = rule.replace(opening, "must")
    if not field:
        return str(rule)
    if detail["type"] == "missing":
        return f"{field} {rule}"
    if isinstance(detail["input"], dict) and detail["type"] == "value_error":
        return f"{field}: {rule}"
    return f"{field} is {_short.repr(detail['input'])}: {rule}"


def _fields_at(model: type[BaseModel], location: Sequence[str | int]) -> list[str]:
    for part in location:
        if part in model.model_fields:
            model = section_model(model.model_fields[str(part)].annotation) or model
    return list(model.model_fields)


def section_model(annotation: Any) -> type[BaseModel] | None:
    """Returns the pydantic model that a field holds, alone or in a list."""
    if isinstance(annotation, type) and get_origin(annotation) is None:
        return annotation if issubclass(annotation, BaseModel) else None
    return next(filter(None, map(section_model, get_args(annotation))), None)
