"""What an outsider may ask for: a model, templates and sampling."""

import json
import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, ValidationInfo, field_validator, model_validator

from submission.model import Model, Real, Whole, omitted_if
from submission.names import check_id
from submission.sources import normalize_source

Profile = Literal["w8a16", "w8a8", "fp8", "w4a16", "none"]
Role = Literal["model", "reward"]

# The whole template language: `{name}` is substituted, and every other brace is text.
PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}")
_CONTENT = {
    "memory_template": "memory",
    "prompt_template": "prompt",
    "bot_template": "message",
    "user_template": "message",
    "response_template": None,
}
_GIVEN_TO_TEMPLATES = ("messages", "tools", "documents", "add_generation_prompt", "raise_exception", "strftime_now")
_ARGUMENTS_BYTES = 4096


def check_revision(revision: str) -> str:
    if not re.fullmatch(r"\w[\w.+@/-]{0,199}", revision, re.ASCII) or ".." in revision:
        raise ValueError("must be a branch, a tag or a commit")
    return revision


def _check_label(text: str) -> str:
    if re.search("[\x00-\x1f\x7f-\x9f\u2028\u2029]", text):
        raise ValueError("must be one line of text, without control characters")
    return text.strip()


def _check_arguments(arguments: dict[str, JsonValue]) -> dict[str, JsonValue]:
    if taken := [name for name in arguments if name in _GIVEN_TO_TEMPLATES or not name.isidentifier()]:
        raise ValueError(f"cannot set {taken[0][:80]!r}, which is no name that is free for an argument")
    try:
        size = len(json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode())
    except ValueError:
        raise ValueError("must hold only finite numbers and valid Unicode text") from None
    if size > _ARGUMENTS_BYTES:
        raise ValueError(f"may take at most {_ARGUMENTS_BYTES:,} bytes as JSON")
    return arguments


Arguments = Annotated[dict[str, JsonValue], AfterValidator(_check_arguments)]
Source = Annotated[str, AfterValidator(normalize_source)]
Revision = Annotated[str, AfterValidator(check_revision)]
Label = Annotated[str, Field(max_length=200), AfterValidator(_check_label)]
Template = Annotated[str, Field(max_length=4096)]
StopWord = Annotated[str, Field(min_length=1, max_length=200)]
Seed = Annotated[
    Whole | None, Field(ge=0, lt=2**53), BeforeValidator(lambda seed: None if seed in (-1, "-1") else seed)
]


class Formatter(Model):
    """How a chat becomes a prompt: by the model's template, or by five, which may use {bot_name} and {user_name}."""

    memory_template: Template = Field("{bot_name}'s Persona: {memory}\n####\n", description="Wraps {memory}.")
    prompt_template: Template = Field("{prompt}\n<START>\n", description="Wraps {prompt}.")
    bot_template: Template = Field("{bot_name}: {message}\n", description="Wraps each {message} of the bot.")
    user_template: Template = Field("{user_name}: {message}\n", description="Wraps every other {message}.")
    response_template: Template = Field("{bot_name}:", description="Ends the prompt; the model goes on from here.")
    truncate_by_message: bool = Field(False, description="Cut a long history by whole messages, not anywhere.")
    chat_template: bool = omitted_if(False, "Use the model's own chat template in place of the five.")
    chat_template_kwargs: Arguments = omitted_if({}, "Variables for the chat template, such as enable_thinking.")

    @property
    def templates(self) -> tuple[str, ...]:
        """The five, unless the chat template takes their place."""
        return () if self.chat_template else tuple(getattr(self, name) for name in _CONTENT)

    def __hash__(self) -> int:
        return hash(self.model_dump_json(exclude={"chat_template_kwargs"}))

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        changed = [name for name in _CONTENT if getattr(self, name) != type(self).model_fields[name].default]
        if self.chat_template and changed:
            raise ValueError(f"chat_template is set, so {changed[0]} would have no effect: keep one of them")
        if self.chat_template_kwargs and not self.chat_template:
            raise ValueError("chat_template_kwargs is set, so chat_template must be true")
        return self

    @field_validator(*_CONTENT)
    @classmethod
    def _known_placeholders(cls, template: str, info: ValidationInfo) -> str:
        content = _CONTENT[str(info.field_name)]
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
    """Returns the formatter for a model whose submission gives none."""
    return Formatter(chat_template=True) if has_chat_template else Formatter()


def default_stopping_words(formatter: Formatter) -> tuple[str, ...]:
    """A turn of the five templates is one line. Under a chat template, the model ends its own turn."""
    return () if formatter.chat_template else ("\n",)


class GenerationParams(Model):
    """Sampling, by vLLM's definitions."""

    temperature: Real = Field(1.0, ge=0, description="0 is greedy.")
    top_p: Real = Field(1.0, gt=0, le=1, description="Keeps the likeliest tokens that hold this much probability.")
    min_p: Real = Field(0.0, ge=0, le=1, description="Drops tokens below this share of the likeliest one.")
    top_k: Whole = Field(40, ge=-1, le=1_000_000, description="Keeps this many tokens; 0 and -1 keep all.")
    presence_penalty: Real = Field(0.0, ge=-2, le=2, description="Taken once from a token already in the reply.")
    frequency_penalty: Real = Field(0.0, ge=-2, le=2, description="Taken for each time a token is in the reply.")
    repetition_penalty: Real = omitted_if(1.0, "Above 1, lowers the tokens of the prompt and the reply.", gt=0)
    stopping_words: tuple[StopWord, ...] = Field(("\n",), max_length=64, description="The reply ends before these.")
    max_input_tokens: Whole = Field(1024, ge=16, description="The prompt is cut to this many tokens.")
    best_of: Whole = Field(8, ge=1, description="Candidates made for each reply; latency grows with it.")
    max_output_tokens: Whole = Field(64, ge=1, description="The longest reply.")
    min_tokens: Whole = omitted_if(0, "Nothing ends a reply within this many tokens.", ge=0)
    reward_max_token_input: Whole = Field(256, ge=1, description="The reward model reads this many last tokens.")
    seed: Seed = Field(None, description="Makes replies repeatable; -1 is none.")

    @model_validator(mode="after")
    def _room_for_min_tokens(self) -> Self:
        if self.min_tokens > self.max_output_tokens:
            raise ValueError(
                f"min_tokens is {self.min_tokens}, but a reply has at most {self.max_output_tokens} tokens"
            )
        return self


class Spec(Model):
    """A submission."""

    model_repo: Source = Field(description="A Hugging Face repo id, its URL, or (on the local target) a folder.")
    model_revision: Revision = Field("main", description="Resolved to a commit, which the first good deployment pins.")
    base_repo: Source | None = omitted_if(None, "For a LoRA: the model to merge it into. Default: the one it names.")
    base_revision: Revision = omitted_if("main", "As model_revision.")
    reward_repo: Source | None = Field(None, description="A sequence classifier that picks among the candidates.")
    reward_revision: Revision = Field("main", description="As model_revision.")
    profile: Profile = Field("w8a16", description="How the weights are quantized; a change rebuilds the artifact.")
    formatter: Formatter = Formatter()
    reward_formatter: Formatter = Formatter()
    generation_params: GenerationParams = GenerationParams()
    submission_id: Annotated[str, AfterValidator(check_id)] | None = Field(
        None, description="The stack's name. Default: made from model_repo."
    )
    model_name: Label | None = Field(None, description="Reported with each prediction. Default: the id.")
    developer_uid: Label | None = Field(None, description="Who submitted it. Default: the repo's owner.")

    @property
    def sources(self) -> dict[str, str]:
        """The repos and folders that it names, by their fields."""
        return {key: source for key in ("model_repo", "base_repo", "reward_repo") if (source := getattr(self, key))}

    @model_validator(mode="after")
    def _reward_revision_has_a_repo(self) -> Self:
        if self.reward_repo is None and self.reward_revision != "main":
            raise ValueError("reward_revision is set, but reward_repo is not")
        return self
