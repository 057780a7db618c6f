"""Rewrites the tables of settings.md from the pydantic models: `python docs/generate_settings.py`."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from submission.channel import ChannelSpec
from submission.parsing.validation_messages import section_model
from submission.platform import Platform
from submission.settings.gate import LOCAL_DEFAULTS, QUALITY_RULES
from submission.spec import Spec

PAGE = Path(__file__).with_name("settings.md")
MODELS: dict[str, type[BaseModel]] = {"submission": Spec, "channel": ChannelSpec, "platform": Platform}

_TABLE = re.compile(r"(<!--generated:(\w+)-->\n).*?(<!--end-->)", re.DOTALL)
# These sections get one row, since their keys are listed elsewhere or are Kubernetes' own.
_UNEXPANDED = re.compile(r"reward_formatter|default_reward\.formatter|gate\.conversations|.*\.tolerations")
# Pydantic names a bound in either way, depending on the validators before it.
_BOUNDS = {"ge": "≥", "minimum": "≥", "gt": ">", "exclusiveMinimum": ">"}
_BOUNDS |= {"le": "≤", "maximum": "≤", "lt": "<", "exclusiveMaximum": "<"}


def render(page: str) -> str:
    """Returns the page with each generated table brought up to date."""
    return _TABLE.sub(lambda match: f"{match[1]}\n{_table(MODELS[match[2]])}\n\n{match[3]}", page)


def _table(model: type[BaseModel]) -> str:
    """Keys that differ only in their name share a row."""
    rows: dict[tuple[str, ...], list[str]] = {}
    for key, *cells in _rows(model, ""):
        rows.setdefault((key.rpartition(".")[0], *cells), []).append(f"`{key}`")
    lines = [" | ".join([", ".join(keys), *cells]) for (_, *cells), keys in rows.items()]
    return "\n".join(["key | default | meaning", "---|---|---", *lines])


def _rows(model: type[BaseModel], prefix: str) -> Iterator[tuple[str, str, str]]:
    properties = model.model_json_schema()["properties"]
    for name, field in model.model_fields.items():
        key, schema, section = prefix + name, properties[name], section_model(field.annotation)
        default = "required" if field.is_required() else "" if section else _default(key, schema.get("default"))
        if key == "serving_classes":
            default = ", ".join(f"{each.gpus}×{each.gpu_memory_gib:g}" for each in field.default) + " GiB"
        yield key, default, f"{field.description} {'' if section else _constraints(schema)}".strip()
        if section and not _UNEXPANDED.fullmatch(key):
            yield from _rows(section, f"{key}[]." if schema.get("type") == "array" else f"{key}.")


def _default(key: str, value: Any) -> str:
    section, _, name = key.partition(".")
    if section == "gate" and name in QUALITY_RULES:
        return f"`auto` ({json.dumps(QUALITY_RULES[name])})"
    if section == "gate" and name in LOCAL_DEFAULTS:
        return f"{_code(value)}; locally {_code(LOCAL_DEFAULTS[name])}"
    return "" if value in (None, "", [], {}) else _code(value)


def _code(value: Any) -> str:
    is_bare = isinstance(value, str) and "{" not in value
    return f"`{value}`" if is_bare else "`" + re.sub(r"\.0\b", "", json.dumps(value)) + "`"


def _constraints(schema: dict[str, Any]) -> str:
    merged = {key: value for part in (schema, *schema.get("anyOf", ())) for key, value in part.items()}
    parts = [f"{sign}{_number(merged[key])}" for key, sign in _BOUNDS.items() if key in merged]
    if len(parts) == 2 and (parts[0][0], parts[1][0]) == ("≥", "≤"):
        parts = [f"{parts[0][1:]}…{parts[1][1:]}"]
    parts += [f"`{choice}`" for choice in merged.get("enum", ())]
    if limit := merged.get("maxItems"):
        parts.append(f"≤{limit} items")
    if (limit := merged.get("maxLength")) and limit != 253:  # any Kubernetes name has that limit
        parts.append(f"≤{limit} characters")
    return f"({', '.join(parts)})" if parts else ""


def _number(value: float) -> str:
    return "2⁵³" if value == 2**53 else f"{value:.12g}"


if __name__ == "__main__":
    PAGE.write_text(render(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
