"""The YAML text of a new submission file. Its comments are the descriptions of the fields."""

import math
import re
import textwrap
from typing import get_args

import yaml
from pydantic import BaseModel

from checks.preflight.suggested_settings import SuggestedSettings
from submission.escaping import escaped
from submission.sources import split_subfolder
from submission.spec import Formatter, Profile, Spec

_WIDTH = 110
_UNQUOTED_SCALAR = re.compile(r"[A-Za-z][\w./-]*", re.ASCII)


def submission_yaml(repo: str, revision: str, settings: SuggestedSettings, base: tuple[str, str] | None = None) -> str:
    lines = [
        *_comment("A Slipway submission. `slipway check FILE` validates it, and `slipway up FILE` deploys it."),
        "",
        *_source_lines("model", repo, revision),
        *(_source_lines("base", *base) if base else []),
        *_comment(f"{Spec.model_fields['profile'].description} One of {', '.join(get_args(Profile))}."),
        f"profile: {Spec.model_fields['profile'].default}",
        "",
        *_comment(f"{Spec.model_fields['reward_repo'].description} Without one, the likeliest candidate wins."),
        "# reward_repo: owner/name",
        "",
        *(line for note in settings.notes for line in _comment(note)),
        *_formatter_lines(settings.formatter),
        "",
        *_section("generation_params", settings.params),
    ]
    return "\n".join(lines) + "\n"


def _source_lines(prefix: str, source: str, revision: str) -> list[str]:
    repo, subfolder = split_subfolder(source)
    values = {"repo": repo, "revision": revision, "subfolder": subfolder}
    return [line for part, value in values.items() if value for line in _field(Spec, f"{prefix}_{part}", value)]


def _formatter_lines(formatter: Formatter) -> list[str]:
    if formatter.chat_template:
        return _section("formatter", formatter, exclude_defaults=True)
    hint = r"Each may use {bot_name} and {user_name}. Keep the double quotes: only they make \n a line break."
    return [*_comment(hint), *_section("formatter", formatter)]


def _section(name: str, values: BaseModel, exclude_defaults: bool = False) -> list[str]:
    given = values.model_dump(mode="json", exclude_none=True, exclude_defaults=exclude_defaults)
    return [f"{name}:", *(f"  {line}" for key, value in given.items() for line in _field(type(values), key, value))]


def _field(model: type[BaseModel], key: str, value: object) -> list[str]:
    return [*_comment(model.model_fields[key].description or ""), f"{key}: {_yaml_value(value)}"]


def _comment(text: str) -> list[str]:
    """Wraps text as comment lines. It may quote the model's files, so line breaks and control codes are removed."""
    return [f"# {line}" for line in textwrap.wrap(escaped(" ".join(text.split())), _WIDTH)]


def _yaml_value(value: object) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {_yaml_value(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_quoted, value))}]"
    if isinstance(value, str):
        bare = _UNQUOTED_SCALAR.fullmatch(value) and value != "None" and yaml.safe_load(value) == value
        return value if bare else _quoted(value)
    return str(value).lower()


def _quoted(text: str) -> str:
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=math.inf).rstrip("\n")
