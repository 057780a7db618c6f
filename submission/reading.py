"""Submission and platform files, read and validated. All of a file's errors come at once."""

import re
from dataclasses import dataclass
from pathlib import Path
from types import NoneType
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError

from submission.channel import ChannelSpec, is_channel
from submission.errors import RefusedError, refuse
from submission.names import submission_id
from submission.parsing.bare_words import NONE, Bare, Word, interpret
from submission.parsing.documents import parse_as_typed, read_text
from submission.parsing.synonyms import our_name
from submission.parsing.validation_messages import MOST_PROBLEMS, describe, model_in, near_miss
from submission.platform import Platform
from submission.settings.gate import Gate
from submission.sources import is_folder
from submission.spec import SOURCE_PREFIXES, Formatter, GenerationParams, Spec, expand_urls
from submission.text import visible

_Document = TypeVar("_Document", bound=BaseModel)
# Fields of a record that say what became of a submission, and happen to resemble a setting.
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
    data = interpret(parse_as_typed(read_text(path), str(path), problems), Platform)
    return _validate(Platform, _with_defaults(_without_empty(data), Platform), path, problems)


def read_submission(path: Path, platform: Platform | None = None) -> SubmissionFile:
    """With a `platform`, its limits are checked too."""
    return parse_submission(read_text(path), path, platform)


def parse_submission(text: str, path: Path, platform: Platform | None = None) -> SubmissionFile:
    """As `read_submission`, for `text` that would lie at `path`."""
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
    typed = parse_as_typed(text, str(path), problems)
    if is_channel(typed):
        fields = _without_empty(interpret(typed, ChannelSpec))
        return _validate(ChannelSpec, _with_defaults(fields, ChannelSpec), path, problems)
    data = {key: _without_empty(value) for key, value in _without_empty(interpret(typed, Spec)).items()}
    ignored = _set_aside_unknown(data, problems)
    data, conflicts = expand_urls(data)
    problems += conflicts
    if platform:
        problems += platform.objections(_valid_part(data, path))
    spec = _validate(Spec, data, path, problems)
    notes = [f"Ignored, since they are not settings: {', '.join(ignored)}."] if ignored else []
    warnings = _escape_warnings(spec)
    if typed.get("profile") == NONE:
        warnings.append(f"profile is None, which means the default, {spec.profile}. For no quantization, write none.")
    return SubmissionFile(spec, tuple(notes), tuple(warnings))


def completed(spec: Spec, identifier: str) -> Spec:
    """The spec with its derived fields filled in."""
    owner = "local" if is_folder(spec.model_repo) else spec.model_repo.partition("/")[0].lower()
    derived = {"model_name": spec.model_name or identifier, "developer_uid": spec.developer_uid or owner}
    return spec.model_copy(update={"submission_id": identifier, **derived})


def to_yaml(spec: Spec) -> str:
    """A submission file that reads back as `spec`."""

    class Dumper(yaml.SafeDumper):
        pass

    def text(dumper: yaml.SafeDumper, value: str) -> yaml.ScalarNode:
        style = None if value.isprintable() and not Word.matches(value) else '"'
        return dumper.represent_scalar("tag:yaml.org,2002:str", value, style=style)

    Dumper.add_representer(str, text)
    data = spec.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    return yaml.dump(data, Dumper=Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)


def _validate(model: type[_Document], data: dict[str, Any], path: Path, problems: list[str]) -> _Document:
    try:
        document = model.model_validate(data, context={"beside": path.absolute().parent})
    except ValidationError as error:
        problems += describe(error, model)
    refuse(str(path), [visible(problem) for problem in problems[:MOST_PROBLEMS]])
    return document


def _valid_part(data: dict[str, Any], path: Path) -> Spec:
    """The fields that the platform has limits for, less those that are wrong anyway."""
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


def _without_empty(value: Any) -> Any:
    """A key with nothing after it means the default."""
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


def _with_defaults(value: Any, model: type[BaseModel] | None) -> Any:
    """Drops the empty settings at every depth, so that they take their defaults. Free maps stay as they are."""
    if model and isinstance(value, list):
        return [_with_defaults(item, model) for item in value]
    if model is None or not isinstance(value, dict):
        return value
    fields = model.model_fields
    return {
        key: _with_defaults(item, model_in(fields[key].annotation)) if key in fields else item
        for key, item in value.items()
        if item is not None or key not in fields or _can_be_turned_off(model, key)
    }


def _can_be_turned_off(model: type[BaseModel], key: str) -> bool:
    """The gate's latency budgets and quality rules are on by default, and null turns one off."""
    field = model.model_fields[key]
    return model is Gate and (
        key == "latency" or (field.default is not None and NoneType in get_args(field.annotation))
    )


def _set_aside_unknown(data: dict[str, Any], problems: list[str]) -> list[str]:
    """Records carry many fields of their own. Those are ignored, but not one that was probably meant as a setting."""
    ignored = []
    is_record = "status" in data or "timestamp" in data
    for key in [key for key in data if key not in Spec.model_fields]:
        value, name = data.pop(key), visible(str(key)[:100])
        section = next((title for title, model in _SECTIONS.items() if key in model.model_fields), None)
        guess = None if key in _RECORD_FIELDS else near_miss(name, list(Spec.model_fields), cutoff=0.8)
        guess = guess or next((f for f in Spec.model_fields if f.endswith(f"_{name}") and not is_record), None)
        if section and not (is_record and _repeats(data.get(section), key, value)):
            problems.append(f"{name} belongs under {section}: indent it there")
        elif not section and (ours := our_name(name)) and not (is_record and key == "reward_model"):
            problems.append(f"{name} is not a field: did you mean {ours}?")
        elif guess and not section:
            problems.append(f"{name} is not a field: did you mean {guess}?")
        else:
            ignored.append(name)
    return ignored


def _repeats(section: Any, key: str, value: Any) -> bool:
    return isinstance(section, dict) and _gist(section.get(key)) == _gist(value)


def _gist(value: Any) -> int | float | str | None:
    """A value less its spelling, since only the one inside the section's dictionary was read as Python."""
    try:
        return Bare.parse(str(value)).value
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
