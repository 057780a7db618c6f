"""OpenAI's chat and text completions, through the submission's formatter and best-of-N."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, Self

from fastapi import FastAPI, Request
from fastapi.responses import Response
from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from serving.asking import Details, Instance
from serving.web import unsupported
from serving.web.answers import CHAT, CONTINUED_CHAT, TEXT, Answer, Detailed
from serving.web.errors import HttpError
from serving.web.parameters import Overrides, at_most, listed
from serving.web.service import Service
from serving.web.streaming import Live
from submission.base_model import Whole
from submission.prompts.openai_messages import ChatMessage
from submission.prompts.prompt import INSTRUCTING, Chat, Conversation, Ending, Name, Turn
from submission.spec import GenerationParams

Json = dict[str, Any]

# As vLLM's by default.
_MOST_LIKELIEST = 20


_TokenId = Annotated[int, Field(strict=True, ge=0)]


class _Completion(Overrides):
    _UNSUPPORTED: ClassVar[unsupported.Neutral] = unsupported.COMMON

    model: str | None = None
    n: Whole | None = Field(None, ge=1)
    stream: bool | None = None
    stream_options: Json | None = None
    stop_token_ids: Annotated[list[_TokenId], Field(max_length=64)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _supported(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        choices = [key for key in ("tool_choice", "function_call") if data.get(key) not in (None, "auto", "none")]
        forced = [f"a {key} that forces a call of tools" for key in choices]
        unsupported.refuse_unsupported(unsupported.unsupported_in(data, cls._UNSUPPORTED) + forced)
        return (
            data if data.get("max_completion_tokens") is None else data | {"max_tokens": data["max_completion_tokens"]}
        )

    @property
    def template_arguments(self) -> Json:
        return self.chat_template_kwargs or {}

    def applied_to(self, params: GenerationParams) -> GenerationParams:
        params = super().applied_to(params)
        if self.n and self.n > params.best_of:
            raise HttpError(400, f"n is {self.n}, but there are only {params.best_of} candidates (best_of).")
        return params


def _false_is_none(value: Any) -> Any:
    return None if value is False else value


def _prompts(value: Any) -> Any:
    return [value] if isinstance(value, list) and value and isinstance(value[0], int) else listed(value)


_Prompt = Annotated[
    Annotated[str, Tag(":text")] | Annotated[list[_TokenId], Tag(":ids")],
    Discriminator(lambda value: ":ids" if isinstance(value, list) else ":text"),
]


class _Text(_Completion):
    prompt: Annotated[
        list[_Prompt], Field(min_length=1), at_most("max_instances", "prompts"), BeforeValidator(_prompts)
    ]
    max_tokens: Whole | None = Field(None, ge=0)
    logprobs: Annotated[Whole | None, Field(ge=0, le=_MOST_LIKELIEST), BeforeValidator(_false_is_none)] = None
    echo: bool | None = None
    add_special_tokens: bool | None = None

    @model_validator(mode="after")
    def _asks_for_something(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("max_tokens may be 0 only with echo")
        return self

    def applied_to(self, params: GenerationParams) -> GenerationParams:
        """An engine makes at least a token, which the answer then leaves out."""
        params = super().applied_to(params)
        return params.model_copy(update={"max_output_tokens": 1, "best_of": 1}) if self.max_tokens == 0 else params


class _Message(ChatMessage):
    reasoning: str | None = None
    reasoning_content: str | None = None
    thinking: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _supported(cls, data: Any) -> Any:
        if isinstance(data, dict):
            unsupported.refuse_unsupported(unsupported.unsupported_in(data, unsupported.MESSAGE))
        return data


class _Chat(_Completion):
    _UNSUPPORTED = unsupported.CHAT

    messages: Annotated[list[_Message], Field(min_length=1), at_most("max_messages", "messages")]
    bot_name: Name | None = None
    user_name: Name | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: Annotated[str, Field(max_length=32)] | None = None
    tools: list[Any] | None = None
    tool_choice: str | None = None
    functions: list[Any] | None = None
    function_call: str | None = None

    @model_validator(mode="after")
    def _one_ending(self) -> Self:
        if self.continue_final_message and self.add_generation_prompt:
            raise ValueError("continue_final_message and add_generation_prompt cannot both be true")
        if self.continue_final_message and all(message.role in INSTRUCTING for message in self.messages):
            raise ValueError("continue_final_message needs a message of the user or the assistant")
        return self

    @property
    def ending(self) -> Ending:
        if self.continue_final_message:
            return "continued"
        return "closed" if self.add_generation_prompt is False else "new_reply"

    @property
    def template_arguments(self) -> Json:
        """As in vLLM, `reasoning_effort` also sets `enable_thinking`, unless the request gives that itself."""
        given = super().template_arguments
        if self.reasoning_effort is None:
            return given
        return {"enable_thinking": self.reasoning_effort != "none", **given, "reasoning_effort": self.reasoning_effort}

    def conversation(self) -> Conversation:
        """The body's `bot_name` and `user_name` replace the messages' own, unless that would make two speakers one."""
        given, usual = {"assistant": self.bot_name, "user": self.user_name}, Conversation()
        names = {"assistant": usual.bot_name, "user": usual.user_name}
        names |= {message.role: message.name for message in self.messages if message.name}
        several = {message.role for message in self.messages if message.name not in (None, "", names.get(message.role))}
        names |= {role: name for role, name in given.items() if name}
        turns = [
            Turn(
                role=message.role,
                sender=(message.role in several and message.name) or names.get(message.role, ""),
                name=message.name,
                message=message.content,
                reasoning=message.reasoning_content or message.thinking or message.reasoning,
            )
            for message in self.messages
        ]
        leading = next((number for number, turn in enumerate(turns) if turn.role not in INSTRUCTING), len(turns))
        return Chat(
            instructions=tuple(turns[:leading]),
            memory="\n".join(turn.message for turn in turns[:leading]),
            prompt=None,
            chat_history=tuple(turns[leading:]),
            bot_name=names["assistant"],
            user_name=names["user"],
            ending=self.ending,
            offers_tools=bool((self.tools or self.functions) and "none" not in (self.tool_choice, self.function_call)),
        )


def add_routes(app: FastAPI, service: Service) -> None:
    async def complete(
        request: Request, body: _Completion, instances: Sequence[Instance], answer: Answer, details: Details
    ) -> Response:
        params = body.applied_to(service.config.generation_params)
        arguments = (request, instances, params, bool(body.ignore_eos), body.template_arguments)
        details = replace(details, stop_token_ids=tuple(body.stop_token_ids or ()))
        work = partial(service.predict, *arguments, details=details)
        if not body.stream:
            return answer.whole(await work())
        live = Live(
            work if answer.count == 1 and not isinstance(answer, Detailed) else lambda _: work(), answer.form.shown
        )
        return answer.streamed(request, live) if await live.has_begun() else answer.at_once(live.task.result())

    def about(request: Request, body: _Completion) -> tuple[str, int, bool]:
        service.check_name(name := body.model or service.names_for(request)[0], request)
        return name, body.n or 1, bool((body.stream_options or {}).get("include_usage"))

    async def chat(request: Request) -> Response:
        body = await service.read(request, _Chat)
        answer = Answer(CONTINUED_CHAT if body.continue_final_message else CHAT, *about(request, body))
        return await complete(request, body, [body.conversation()], answer, Details())

    async def text(request: Request) -> Response:
        body = await service.read(request, _Text)
        details = Details(body.logprobs, bool(body.echo), add_special_tokens=body.add_special_tokens is not False)
        if body.logprobs is None and not body.echo:
            return await complete(request, body, body.prompt, Answer(TEXT, *about(request, body)), details)
        answer = Detailed(*about(request, body), details, body.max_tokens != 0, service.token_text)
        return await complete(request, body, body.prompt, answer, details)

    app.add_route("/v1/chat/completions", chat, ["POST"])
    app.add_route("/v1/completions", text, ["POST"])
