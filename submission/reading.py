"""Readers of submission, channel and platform files. Each reports all of a file's errors at once."""

import re
from dataclasses import dataclass
from pathlib import Path
from types import NoneType
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError

from submission.ages import parse_duration
from submission.channel import ChannelSpec, is_channel
from submission.errors import RefusedError, refuse_if_any
from submission.escaping import escaped
from submission.names import submission_id
from submission.parsing.documents import parse_document, read_text
from submission.parsing.scalars import NONE, PythonScalar, YamlScalar, resolve_scalars
from submission.parsing.synonyms import suggest_setting
from submission.parsing.validation_messages import MAX_PROBLEMS, closest_match, describe_errors, section_model
from submission.platform import Platform
from submission.settings.gate import Gate
from submission.sources import is_folder
from submission.spec import SOURCE_PREFIXES, Formatter, GenerationParams, Spec, expand_urls

_Document = TypeVar("_Document", bound=BaseModel)
# Fields of a pasted record that only resemble a setting's name.
_RECORD_FIELDS = {"model_size", "model_group", "model_score", "model_num_parameters", "submission_type", "display_name"}
_SECTIONS: dict[str, type[BaseModel]] = {"generation_params": GenerationParams, "formatter": Formatter}


@dataclass(frozen=True)
class SubmissionFile:
    spec: Spec
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def submission_id(self) -> str:
        return self.spec.submission_id or submission_id(self.spec.model_source)


def read_platform(path: Path | None) -> Platform:
    if path is None:
        return Platform()
    problems: list[str] = []
    data = resolve_scalars(parse_document(read_text(path), str(path), problems), Platform)
    return _validate(Platform, _drop_null_settings(_drop_nulls(data), Platform), path, problems)


def read_submission(path: Path, platform: Platform | None = None) -> SubmissionFile:
    """Reads a submission file. With a `platform`, also checks it against that platform's limits."""
    return parse_submission(read_text(path), path, platform)


def parse_submission(text: str, path: Path, platform: Platform | None = None) -> SubmissionFile:
    """Parses a submission's text. `path` names it in errors, and relative folders are resolved beside it."""
    found = parse_file(text, path, platform)
    if isinstance(found, ChannelSpec):
        raise RefusedError(f"{path} is a channel's file, and a submission's is needed here.")
    return found


def read_channel(path: Path) -> ChannelSpec:
    found = read_file(path)
    if not isinstance(found, ChannelSpec):
        raise RefusedError(f"{path} is a submission's file, and a channel's is needed here.")
    return found


def read_file(path: Path, platform: Platform | None = None) -> SubmissionFile | ChannelSpec:
    return parse_file(read_text(path), path, platform)


def parse_file(text: str, path: Path, platform: Platform | None = None) -> SubmissionFile | ChannelSpec:
    problems: list[str] = []
    raw = parse_document(text, str(path), problems)
    if is_channel(raw):
        fields = _drop_nulls(resolve_scalars(raw, ChannelSpec))
        return _validate(ChannelSpec, _drop_null_settings(fields, ChannelSpec), path, problems)
    data = {key: _drop_nulls(value) for key, value in _drop_nulls(resolve_scalars(raw, Spec)).items()}
    ignored = _pop_unknown_fields(data, problems)
    data, conflicts = expand_urls(data)
    problems += conflicts
    if platform:
        problems += platform.problems_with(_spec_from_valid_fields(data, path))
    spec = _validate(Spec, data, path, problems)
    notes = [f"Ignored, since they are not settings: {', '.join(ignored)}."] if ignored else []
    warnings = _escape_warnings(spec)
    if platform and spec.lifetimes:
        allowed = platform.lifetimes.shortened_by(spec.lifetimes)
        longer = ((key, age, getattr(allowed, key)) for key, age in spec.lifetimes if age)
        warnings += [
            f"lifetimes.{key} is {age}, but this platform's {limit} is shorter, and applies."
            for key, age, limit in longer
            if parse_duration(limit) < parse_duration(age)
        ]
    if raw.get("profile") == NONE:
        warnings.append(f"profile is None, which means the default, {spec.profile}. For no quantization, write none.")
    return SubmissionFile(spec, tuple(notes), tuple(warnings))


def with_derived_fields(spec: Spec, identifier: str) -> Spec:
    owner = "local" if is_folder(spec.model_repo) else spec.model_repo.partition("/")[0].lower()
    derived = {"model_name": spec.model_name or identifier, "developer_uid": spec.developer_uid or owner}
    return spec.model_copy(update={"submission_id": identifier, **derived})


class _SpecDumper(yaml.SafeDumper):
    def represent_data(self, data: Any) -> Any:
        if isinstance(data, str) and (not data.isprintable() or YamlScalar.matches(data)):
            return self.represent_scalar("tag:yaml.org,2002:str", data, style='"')
        return super().represent_data(data)


def to_yaml(spec: Spec) -> str:
    """Returns a submission file that reads back as `spec`."""
    data = spec.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    return yaml.dump(data, Dumper=_SpecDumper, sort_keys=False, allow_unicode=True, width=1 << 20)


def _validate(model: type[_Document], data: dict[str, Any], path: Path, problems: list[str]) -> _Document:
    try:
        document = model.model_validate(data, context={"beside": path.absolute().parent})
    except ValidationError as error:
        problems += describe_errors(error, model)
    refuse_if_any(str(path), [escaped(problem) for problem in problems[:MAX_PROBLEMS]])
    return document


def _spec_from_valid_fields(data: dict[str, Any], path: Path) -> Spec:
    """Returns a spec of only the valid repos and sampling fields, so that limits are checked despite other errors."""
    kept: dict[str, Any] = {"model_repo": "any/model", "generation_params": {}}
    params = data.get("generation_params")
    trials: list[dict[str, Any]] = [{key: data[key]} for prefix in SOURCE_PREFIXES if (key := f"{prefix}_repo") in data]
    trials += [{"generation_params": {k: v}} for k, v in (params.items() if isinstance(params, dict) else ())][:50]
    spec = Spec.model_validate(kept)
    for trial in trials:
        merged = kept | trial | {"generation_params": kept["generation_params"] | trial.get("generation_params", {})}
        try:
            spec, kept = Spec.model_validate(merged, context={"beside": path.absolute().parent}), merged
        except ValidationError:
            continue
    return spec


def _drop_nulls(value: Any) -> Any:
    """Drops the keys that have no value, so that they take their defaults."""
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


def _drop_null_settings(value: Any, model: type[BaseModel] | None) -> Any:
    """Drops the settings that have no value, at every depth. Free-form maps such as `env` are left unchanged."""
    if model and isinstance(value, list):
        return [_drop_null_settings(item, model) for item in value]
    if model is None or not isinstance(value, dict):
        return value
    fields = model.model_fields
    return {
        key: _drop_null_settings(item, section_model(fields[key].annotation)) if key in fields else item
        for key, item in value.items()
        if item is not None or key not in fields or _can_be_turned_off(model, key)
    }


def _can_be_turned_off(model: type[BaseModel], key: str) -> bool:
    """The gate's latency budgets and quality rules are on by default, and null turns one off."""
    field = model.model_fields[key]
    is_optional = field.default is not None and NoneType in get_args(field.annotation)
    return model is Gate and (key == "latency" or is_optional)


def _pop_unknown_fields(data: dict[str, Any], problems: list[str]) -> list[str]:
    """Removes unknown fields and returns the ignored ones. One that looks like a mistyped setting is a problem."""
    ignored = []
    is_record = "status" in data or "timestamp" in data
    for key in [key for key in data if key not in Spec.model_fields]:
        value, name = data.pop(key), escaped(str(key)[:100])
        section = next((title for title, model in _SECTIONS.items() if key in model.model_fields), None)
        guess = None if key in _RECORD_FIELDS else closest_match(name, list(Spec.model_fields), cutoff=0.8)
        guess = guess or next((f for f in Spec.model_fields if f.endswith(f"_{name}") and not is_record), None)
        guess = (None if is_record and key == "reward_model" else suggest_setting(name)) or guess
        if section and not (is_record and _repeats_section_value(data.get(section), key, value)):
            problems.append(f"{name} belongs under {section}: indent it there")
        elif guess and not section:
            problems.append(f"{name} is not a field: did you mean {guess}?")
        else:
            ignored.append(name)
    return ignored


def _repeats_section_value(section: Any, key: str, value: Any) -> bool:
    return isinstance(section, dict) and _normalize_value(section.get(key)) == _normalize_value(value)


def _normalize_value(value: Any) -> int | float | str | None:
    """Returns a form in which a record's two copies of a value are equal, though only one was parsed as Python."""
    try:
        return PythonScalar.parse(str(value)).value
    except ValueError:
        text = re.sub(r"""[\\'"]|(?<=,) """, "", str(value))
        return text.lower() if text in ("True", "False") else text


def _escape_warnings(spec: Spec) -> list[str]:
    texts = {f"generation_params.stopping_words[{i}]": w for i, w in enumerate(spec.generation_params.stopping_words)}
    for section in ("formatter", "reward_formatter"):
        texts |= {f"{section}.{key}": value for key, value in getattr(spec, section) if isinstance(value, str)}
    return [
        f'{field} holds a backslash and an n, not a newline. In YAML, write "\\n" in double quotes.'
        for field, text in texts.items()
        if "\\n" in text
    ]
