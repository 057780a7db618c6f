"""OpenAI's chat and text completion routes, served with the submission's formatter and best-of-N sampling."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Annotated, Any, ClassVar, Self

from fastapi import FastAPI, Request
from fastapi.responses import Response
from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from serving.datatypes import Instance, RequestOptions
from serving.web import unsupported_fields
from serving.web.errors import HttpError
from serving.web.openai_responses import (
    CHAT,
    CONTINUED_CHAT,
    TEXT,
    CompletionKind,
    EchoLogprobsBuilder,
    ResponseBuilder,
)
from serving.web.sampling_overrides import SamplingOverrides, as_list, max_items
from serving.web.service import PredictorService
from serving.web.streaming import TextStream
from submission.base_model import Integer
from submission.prompts.openai_messages import ChatMessage
from submission.prompts.prompt import SYSTEM_ROLES, Conversation, OpenAIChat, PromptEnding, SpeakerName, Turn
from submission.spec import GenerationParams

Json = dict[str, Any]

_MAX_LOGPROBS = 20  # vLLM's default
_TokenId = Annotated[int, Field(strict=True, ge=0)]


class _OpenAIRequest(SamplingOverrides):
    _UNSUPPORTED: ClassVar[unsupported_fields.NeutralValues] = unsupported_fields.COMMON

    model: str | None = None
    n: Integer | None = Field(None, ge=1)
    stream: bool | None = None
    stream_options: Json | None = None
    stop_token_ids: Annotated[list[_TokenId], Field(max_length=64)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _reject_unsupported(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        choices = [key for key in ("tool_choice", "function_call") if data.get(key) not in (None, "auto", "none")]
        forced = [f"a {key} that forces a call of tools" for key in choices]
        unsupported_fields.refuse_unsupported(data, cls._UNSUPPORTED, *forced)
        limit = data.get("max_completion_tokens")
        return data if limit is None else data | {"max_tokens": limit}

    @property
    def template_arguments(self) -> Json:
        return self.chat_template_kwargs or {}

    def apply_to(self, params: GenerationParams) -> GenerationParams:
        params = super().apply_to(params)
        if self.n and self.n > params.best_of:
            raise HttpError(400, f"n is {self.n}, but there are only {params.best_of} candidates (best_of).")
        return params


def _false_is_none(value: Any) -> Any:
    return None if value is False else value


def _as_prompt_list(value: Any) -> Any:
    return [value] if isinstance(value, list) and value and isinstance(value[0], int) else as_list(value)


_Prompt = Annotated[
    Annotated[str, Tag(":text")] | Annotated[list[_TokenId], Tag(":ids")],
    Discriminator(lambda value: ":ids" if isinstance(value, list) else ":text"),
]


class _CompletionRequest(_OpenAIRequest):
    prompt: Annotated[
        list[_Prompt], Field(min_length=1), max_items("max_instances", "prompts"), BeforeValidator(_as_prompt_list)
    ]
    max_tokens: Integer | None = Field(None, ge=0)
    logprobs: Annotated[Integer | None, Field(ge=0, le=_MAX_LOGPROBS), BeforeValidator(_false_is_none)] = None
    echo: bool | None = None
    add_special_tokens: bool | None = None

    @model_validator(mode="after")
    def _require_output(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("max_tokens may be 0 only with echo")
        return self

    def apply_to(self, params: GenerationParams) -> GenerationParams:
        """Turns max_tokens=0 into 1, since an engine generates at least one token. The response omits that token."""
        params = super().apply_to(params)
        return params.model_copy(update={"max_output_tokens": 1, "best_of": 1}) if self.max_tokens == 0 else params


class _RequestMessage(ChatMessage):
    reasoning: str | None = None
    reasoning_content: str | None = None
    thinking: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _reject_unsupported(cls, data: Any) -> Any:
        if isinstance(data, dict):
            unsupported_fields.refuse_unsupported(data, unsupported_fields.MESSAGE)
        return data


class _ChatCompletionRequest(_OpenAIRequest):
    _UNSUPPORTED = unsupported_fields.CHAT

    messages: Annotated[list[_RequestMessage], Field(min_length=1), max_items("max_messages", "messages")]
    bot_name: SpeakerName | None = None
    user_name: SpeakerName | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: Annotated[str, Field(max_length=32)] | None = None
    tools: list[Any] | None = None
    tool_choice: str | None = None
    functions: list[Any] | None = None
    function_call: str | None = None

    @model_validator(mode="after")
    def _validate_ending(self) -> Self:
        if self.continue_final_message and self.add_generation_prompt:
            raise ValueError("continue_final_message and add_generation_prompt cannot both be true")
        if self.continue_final_message and all(message.role in SYSTEM_ROLES for message in self.messages):
            raise ValueError("continue_final_message needs a message of the user or the assistant")
        return self

    @property
    def ending(self) -> PromptEnding:
        if self.continue_final_message:
            return "continued"
        return "closed" if self.add_generation_prompt is False else "new_reply"

    @property
    def template_arguments(self) -> Json:
        """Adds `reasoning_effort`. As in vLLM, it also sets `enable_thinking` unless the request gives that."""
        given = super().template_arguments
        if self.reasoning_effort is None:
            return given
        return {"enable_thinking": self.reasoning_effort != "none", **given, "reasoning_effort": self.reasoning_effort}

    def conversation(self) -> Conversation:
        """Converts the messages. `bot_name` and `user_name` rename the senders, unless a role has several."""
        given, defaults = {"assistant": self.bot_name, "user": self.user_name}, Conversation()
        names = {"assistant": defaults.bot_name, "user": defaults.user_name}
        names |= {message.role: message.name for message in self.messages if message.name}
        shared_roles = {each.role for each in self.messages if each.name not in (None, "", names.get(each.role))}
        names |= {role: name for role, name in given.items() if name}
        turns = [
            Turn(
                role=message.role,
                sender=(message.role in shared_roles and message.name) or names.get(message.role, ""),
                name=message.name,
                message=message.content,
                reasoning=message.reasoning_content or message.thinking or message.reasoning,
            )
            for message in self.messages
        ]
        leading = next((number for number, turn in enumerate(turns) if turn.role not in SYSTEM_ROLES), len(turns))
        return OpenAIChat(
            instructions=tuple(turns[:leading]),
            memory="\n".join(turn.message for turn in turns[:leading]),
            prompt=None,
            chat_history=tuple(turns[leading:]),
            bot_name=names["assistant"],
            user_name=names["user"],
            ending=self.ending,
            offers_tools=bool((self.tools or self.functions) and "none" not in (self.tool_choice, self.function_call)),
        )


def add_routes(app: FastAPI, service: PredictorService) -> None:
    async def complete(
        request: Request, body: _OpenAIRequest, instances: Sequence[Instance], kind: CompletionKind
    ) -> Response:
        service.require_known_name(name := body.model or service.names_for(request)[0], request)
        params = body.apply_to(service.config.generation_params)
        stop_ids = tuple(body.stop_token_ids or ())
        options = RequestOptions(bool(body.ignore_eos), body.template_arguments, stop_token_ids=stop_ids)
        settings = (kind, name, body.n or 1, bool((body.stream_options or {}).get("include_usage")))
        builder, can_stream = ResponseBuilder(*settings), (body.n or 1) == 1
        if isinstance(body, _CompletionRequest):
            bos = body.add_special_tokens is not False
            options = replace(options, top_logprobs=body.logprobs, echo=bool(body.echo), add_special_tokens=bos)
            if body.logprobs is not None or body.echo:
                builder = EchoLogprobsBuilder(*settings, options, body.max_tokens != 0, cache(service.token_text))
                can_stream = False
        predict = partial(service.predict, request, instances, params, options)
        if not body.stream:
            return builder.json_response(await predict())
        stream = TextStream(predict if can_stream else lambda _: predict(), builder.kind.trim)
        if await stream.wait_for_text():
            return builder.live_stream(request, stream)
        return builder.buffered_stream(stream.task.result())

    # The handlers' names are the values of the metrics' `route` label.
    async def chat(request: Request) -> Response:
        body = await service.parse_body(request, _ChatCompletionRequest)
        kind = CONTINUED_CHAT if body.continue_final_message else CHAT
        return await complete(request, body, [body.conversation()], kind)

    async def text(request: Request) -> Response:
        body = await service.parse_body(request, _CompletionRequest)
        return await complete(request, body, body.prompt, TEXT)

    app.add_route("/v1/chat/completions", chat, ["POST"])
    app.add_route("/v1/completions", text, ["POST"])
