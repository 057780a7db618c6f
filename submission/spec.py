"""The submission file: the model, templates and sampling that an untrusted submitter may choose."""

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from submission.ages import Ages
from submission.base_model import FrozenModel, Integer, Number, omitted_if
from submission.names import validate_id
from submission.sources import join_subfolder, parse_source, split_subfolder, split_url, validate_subfolder

Profile = Literal["w8a16", "w8a8", "fp8", "w4a16", "none"]
Role = Literal["model", "reward"]
# Each is the prefix of three fields of `Spec`: `_repo`, `_revision` and `_subfolder`.
SOURCE_PREFIXES = ("model", "base", "reward", "reward_base")
BASE_PREFIX: dict[Role, str] = {"model": "base", "reward": "reward_base"}
FORMATTER_FIELD: dict[Role, str] = {"model": "formatter", "reward": "reward_formatter"}
ROLE_NAME: dict[Role, str] = {"model": "model", "reward": "reward model"}

# The whole template language: `{name}` is substituted, and every other brace is text.
PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}")
# The five templates, and the placeholder for the content that each wraps.
_TEMPLATES = {
    "memory_template": "memory",
    "prompt_template": "prompt",
    "bot_template": "message",
    "user_template": "message",
    "response_template": None,
}
_RESERVED_KWARGS = ("messages", "tools", "documents", "add_generation_prompt", "raise_exception", "strftime_now")
_MAX_KWARGS_BYTES = 4096
_REVISION_HELP = "A branch, tag or commit, which the first successful `up` pins."
_SUBFOLDER_HELP = "The model's folder within the repo."


def validate_revision(revision: str) -> str:
    if not re.fullmatch(r"\w[\w.+@/-]{0,199}", revision, re.ASCII) or ".." in revision:
        raise ValueError("must be a branch, a tag or a commit")
    return revision


def _validate_label(text: str) -> str:
    if re.search("[\x00-\x1f\x7f-\x9f\u2028\u2029]", text):
        raise ValueError("must be one line of text, without control characters")
    return text.strip()


def _validate_template_kwargs(arguments: dict[str, JsonValue]) -> dict[str, JsonValue]:
    if reserved := [name for name in arguments if name in _RESERVED_KWARGS or not name.isidentifier()]:
        raise ValueError(f"cannot set {reserved[0][:80]!r}, which is reserved or is not a valid variable name")
    try:
        size = len(json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode())
    except ValueError:
        raise ValueError("must hold only finite numbers and valid Unicode text") from None
    if size > _MAX_KWARGS_BYTES:
        raise ValueError(f"may take at most {_MAX_KWARGS_BYTES:,} bytes as JSON")
    return arguments


def _hide_default(schema: dict[str, Any]) -> None:
    """Removes a default from the JSON Schema, since the real one depends on the model."""
    schema.pop("default", None)


TemplateKwargs = Annotated[dict[str, JsonValue], AfterValidator(_validate_template_kwargs)]
Source = Annotated[str, AfterValidator(lambda text, info: parse_source(text, (info.context or {}).get("beside")))]
Revision = Annotated[str, AfterValidator(validate_revision)]
Subfolder = Annotated[str, AfterValidator(validate_subfolder)]
Label = Annotated[str, Field(max_length=200), AfterValidator(_validate_label)]
Template = Annotated[str, Field(max_length=4096)]
StopWord = Annotated[str, Field(min_length=1, max_length=200)]
Seed = Annotated[
    Integer | None, Field(ge=0, lt=2**53), BeforeValidator(lambda seed: None if seed in (-1, "-1") else seed)
]


class Formatter(FrozenModel):
    """The prompt format: the model's chat template, or five templates that may use {bot_name} and {user_name}."""

    memory_template: Template = Field("{bot_name}'s Persona: {memory}\n####\n", description="Wraps `{memory}`.")
    prompt_template: Template = Field("{prompt}\n<START>\n", description="Wraps `{prompt}`.")
    bot_template: Template = Field("{bot_name}: {message}\n", description="Wraps each `{message}` of the bot.")
    user_template: Template = Field("{user_name}: {message}\n", description="Wraps every other `{message}`.")
    response_template: Template = Field("{bot_name}:", description="Ends the prompt and opens the reply.")
    truncate_by_message: bool = Field(False, description="Truncates a long history by whole messages.")
    chat_template: bool = omitted_if(False, "Uses the model's chat template instead of the five templates.")
    chat_template_kwargs: TemplateKwargs = omitted_if({}, "Template variables, such as `enable_thinking`; up to 4 KiB.")

    @property
    def templates(self) -> tuple[str, ...]:
        """Returns the five templates, or none if the chat template is used."""
        return () if self.chat_template else tuple(getattr(self, name) for name in _TEMPLATES)

    def __hash__(self) -> int:
        return hash(self.model_dump_json(exclude={"chat_template_kwargs"}))

    @model_validator(mode="after")
    def _validate_template_choice(self) -> Self:
        changed = [name for name in _TEMPLATES if getattr(self, name) != type(self).model_fields[name].default]
        if self.chat_template and changed:
            raise ValueError(f"chat_template is set, so {changed[0]} would have no effect: keep one of them")
        if self.chat_template_kwargs and not self.chat_template:
            raise ValueError("chat_template_kwargs is set, so chat_template must be true")
        return self

    @field_validator(*_TEMPLATES)
    @classmethod
    def _validate_placeholders(cls, template: str, info: ValidationInfo) -> str:
        content = _TEMPLATES[str(info.field_name)]
        allowed = ["bot_name", "user_name", *([content] if content else [])]
        used = PLACEHOLDER.findall(template)
        if unknown := [name for name in used if name not in allowed]:
            choices = ", ".join(f"{{{name}}}" for name in allowed)
            raise ValueError(f"uses {{{unknown[0]}}}, but this template can use only {choices}")
        if content == "message" and content not in used:
            raise ValueError("must contain {message}, or the model would never see what was said")
        if content and used.count(content) > 1:
            raise ValueError(f"must contain {{{content}}} only once")
        return template


def default_formatter(has_chat_template: bool) -> Formatter:
    return Formatter(chat_template=True) if has_chat_template else Formatter()


def default_stopping_words(formatter: Formatter) -> tuple[str, ...]:
    """Returns a newline for the five templates, whose turns are lines. A chat template's model ends its own turn."""
    return () if formatter.chat_template else ("\n",)


class GenerationParams(FrozenModel):
    temperature: Number = Field(1.0, ge=0, description="Sampling temperature; 0 is greedy.")
    top_p: Number = Field(1.0, gt=0, le=1, description="Keeps the top tokens with this total probability.")
    min_p: Number = Field(0.0, ge=0, le=1, description="Drops tokens below this fraction of the top one.")
    top_k: Integer = Field(40, ge=-1, le=1_000_000, description="Keeps this many tokens; 0 and -1 keep all.")
    presence_penalty: Number = Field(0.0, ge=-2, le=2, description="Penalizes a reply's tokens once each.")
    frequency_penalty: Number = Field(0.0, ge=-2, le=2, description="Penalizes a reply's tokens per occurrence.")
    repetition_penalty: Number = omitted_if(1.0, "Above 1, penalizes tokens of the prompt and reply.", gt=0)
    stopping_words: tuple[StopWord, ...] = Field(
        ("\n",),
        max_length=64,
        json_schema_extra=_hide_default,
        description="Texts that end the reply; by default a newline, or none under a chat template.",
    )
    max_input_tokens: Integer = Field(1024, ge=16, description="The prompt is truncated to this length.")
    best_of: Integer = Field(8, ge=1, description="Candidates generated per reply; latency grows with it.")
    max_output_tokens: Integer = Field(64, ge=1, description="The longest reply.")
    min_tokens: Integer = omitted_if(0, "The shortest reply, up to `max_output_tokens`.", ge=0)
    reward_max_token_input: Integer = Field(256, ge=1, description="The reward model reads this many last tokens.")
    seed: Seed = Field(None, description="Makes replies repeatable; -1 means no seed.")

    @model_validator(mode="after")
    def _validate_min_tokens(self) -> Self:
        if self.min_tokens > (limit := self.max_output_tokens):
            raise ValueError(f"min_tokens is {self.min_tokens}, but a reply has at most {limit} tokens")
        return self


class Spec(FrozenModel):
    """A submission file."""

    model_repo: Source = Field(description="A model or LoRA: its Hub id, URL or, locally, a relative folder.")
    model_revision: Revision = Field("main", description=_REVISION_HELP)
    model_subfolder: Subfolder = omitted_if("", _SUBFOLDER_HELP)
    base_repo: Source | None = omitted_if(None, "The model that a LoRA is merged into; by default the one it names.")
    base_revision: Revision = omitted_if("main", _REVISION_HELP)
    base_subfolder: Subfolder = omitted_if("", _SUBFOLDER_HELP)
    reward_repo: Source | None = Field(
        None, description="A sequence classifier that picks the best candidate; by default `default_reward`."
    )
    reward_revision: Revision = Field("main", description=_REVISION_HELP)
    reward_subfolder: Subfolder = omitted_if("", _SUBFOLDER_HELP)
    reward_base_repo: Source | None = omitted_if(None, "The base of a reward model that is a LoRA.")
    reward_base_revision: Revision = omitted_if("main", _REVISION_HELP)
    reward_base_subfolder: Subfolder = omitted_if("", _SUBFOLDER_HELP)
    profile: Profile = Field("w8a16", description="How the weights are quantized.")
    # Where the formatters or the stop words are not given, only `Plan.resolved_spec` has the values that are served.
    formatter: Formatter = Field(
        Formatter(),
        json_schema_extra=_hide_default,
        description="Builds the prompt; by default the model's chat template, if any, else the five templates.",
    )
    reward_formatter: Formatter = Field(
        Formatter(),
        json_schema_extra=_hide_default,
        description="Builds the reward model's prompt, with the keys of `formatter`.",
    )
    generation_params: GenerationParams = Field(
        GenerationParams(), json_schema_extra=_hide_default, description="Sampling settings, as vLLM defines them."
    )
    submission_id: Annotated[str, AfterValidator(validate_id)] | None = Field(
        None, description="The stack's name, up to 63 of `a-z0-9_-`; by default derived from the repo."
    )
    model_name: Label | None = Field(None, description="Reported with each prediction; by default the id.")
    developer_uid: Label | None = Field(None, description="Who may update it; by default the repo's owner.")
    lifetimes: Ages | None = omitted_if(None, "A shorter life than the platform's `lifetimes` give it.")

    @property
    def sources(self) -> dict[str, str]:
        """Returns the repos and folders that the spec names, by field name."""
        return {f"{prefix}_repo": repo for prefix in SOURCE_PREFIXES if (repo := getattr(self, f"{prefix}_repo"))}

    @property
    def model_source(self) -> str:
        """Returns the model's repo with its subfolder, from which the default id is derived."""
        return join_subfolder(self.model_repo, self.model_subfolder)

    def source(self, prefix: str) -> tuple[str | None, str]:
        """Returns the repo with its subfolder, and the revision, for one of `SOURCE_PREFIXES`."""
        repo, subfolder = getattr(self, f"{prefix}_repo"), getattr(self, f"{prefix}_subfolder")
        return repo and join_subfolder(repo, subfolder), getattr(self, f"{prefix}_revision")

    def is_explicit(self, field: str) -> bool:
        """Returns whether the submitter set this field of the spec or of its `generation_params`."""
        return field in self.model_fields_set or field in self.generation_params.model_fields_set

    @model_serializer(mode="wrap")
    def _omit_model_dependent_defaults(self, serialize: SerializerFunctionWrapHandler) -> Any:
        """Omits unset formatters and stop words, which would count as the submitter's choice when read again."""
        document = serialize(self)
        for field in ("formatter", "reward_formatter"):
            if not self.is_explicit(field):
                document.pop(field, None)
        if not self.is_explicit("stopping_words"):
            document.get("generation_params", {}).pop("stopping_words", None)
        return document

    @model_validator(mode="before")
    @classmethod
    def _expand_urls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        expanded, conflicts = expand_urls(data)
        if conflicts:
            raise ValueError(conflicts[0])
        return expanded

    @model_validator(mode="after")
    def _require_repo_for_details(self) -> Self:
        needs = {"base_subfolder": "base_repo", "reward_base_subfolder": "reward_base_repo"}
        reward_fields = ("reward_revision", "reward_subfolder", "reward_base_repo", "reward_base_revision")
        for field, repo in (needs | dict.fromkeys(reward_fields, "reward_repo")).items():
            if getattr(self, repo) is None and getattr(self, field) != type(self).model_fields[field].default:
                raise ValueError(f"{field} is set, but {repo} is not")
        return self


def expand_urls(data: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Moves the revision and the subfolder of each Hub URL into their own fields. Also returns the conflicts."""
    data, conflicts = dict(data), []
    for prefix in SOURCE_PREFIXES:
        text = data.get(f"{prefix}_repo")
        if not isinstance(text, str):
            continue
        source, revision = split_url(text)
        repo, subfolder = split_subfolder(source)
        if not (revision or subfolder) or source.startswith((".", "~")) or repo.endswith(":"):
            continue
        data[f"{prefix}_repo"] = repo
        for part, value in (("revision", revision), ("subfolder", subfolder)):
            key = f"{prefix}_{part}"
            if value and str(data.setdefault(key, value)).strip("/") != value:
                given = f"{key} is {data[key]!r:.100}"
                conflicts.append(f"{prefix}_repo names the {part} {value:.100}, but {given}: keep one")
    return data, conflicts
