"""OpenAI's chat and text completions, through the submission's formatter and best-of-N."""

from functools import partial
from typing import Annotated, Any, Self

from fastapi import FastAPI, Request
from fastapi.responses import Response
from pydantic import BeforeValidator, Field, model_validator

from serving.web.answers import CHAT, TEXT, Answer, Form
from serving.web.errors import HttpError
from serving.web.parameters import Overrides, at_most, listed
from serving.web.service import Service
from serving.web.streaming import Live
from submission.messages import ChatMessage
from submission.model import Whole
from submission.prompt import INSTRUCTING, Chat, Conversation, Name, Turn
from submission.spec import GenerationParams

Json = dict[str, Any]

# Ignoring these would give an answer of another kind than the one asked for.
_UNSUPPORTED = ("tools", "functions", "logprobs", "logit_bias", "echo", "suffix", "audio")


class _Completion(Overrides):
    model: str | None = None
    n: Whole | None = Field(None, ge=1)
    stream: bool | None = None
    stream_options: Json | None = None

    @model_validator(mode="before")
    @classmethod
    def _supported(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        asked = [key for key in _UNSUPPORTED if data.get(key)]
        if data.get("response_format") not in (None, {"type": "text"}):
            asked.append("response_format")
        if asked:
            raise ValueError(f"this server does not support {', '.join(asked)}")
        return {**data, "max_tokens": data["max_completion_tokens"]} if data.get("max_completion_tokens") else data

    def applied_to(self, params: GenerationParams) -> GenerationParams:
        params = super().applied_to(params)
        if self.n and self.n > params.best_of:
            raise HttpError(400, f"n is {self.n}, but there are only {params.best_of} candidates (best_of).")
        return params


class _Text(_Completion):
    prompt: Annotated[list[str], Field(min_length=1), at_most("max_instances", "prompts"), BeforeValidator(listed)]


class _Chat(_Completion):
    messages: Annotated[list[ChatMessage], Field(min_length=1), at_most("max_messages", "messages")]
    bot_name: Name | None = None
    user_name: Name | None = None

    @model_validator(mode="after")
    def _someone_speaks(self) -> Self:
        if all(message.role in INSTRUCTING for message in self.messages):
            raise ValueError("messages must hold at least one of the user or the assistant")
        return self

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
            )
            for message in self.messages
        ]
        leading = next(number for number, turn in enumerate(turns) if turn.role not in INSTRUCTING)
        return Chat(
            instructions=tuple(turns[:leading]),
            memory="\n".join(turn.message for turn in turns[:leading]),
            prompt=None,
            chat_history=tuple(turns[leading:]),
            bot_name=names["assistant"],
            user_name=names["user"],
        )


def add_routes(app: FastAPI, service: Service) -> None:
    async def complete(
        request: Request, body: _Completion, instances: list[Conversation | str], form: Form
    ) -> Response:
        service.check_name(name := body.model or service.config.name)
        params = body.applied_to(service.config.generation_params)
        work = partial(service.predict, request, instances, params, body.ignore_eos, body.chat_template_kwargs)
        answer = Answer(form, name, body.n or 1, bool((body.stream_options or {}).get("include_usage")))
        if not body.stream:
            return answer.whole(await work())
        live = Live(work if answer.count == 1 else lambda _: work(), form.shown)
        return answer.streamed(request, live) if await live.has_begun() else answer.at_once(live.task.result())

    async def chat(request: Request) -> Response:
        body = await service.read(request, _Chat)
        return await complete(request, body, [body.conversation()], CHAT)

    async def text(request: Request) -> Response:
        body = await service.read(request, _Text)
        return await complete(request, body, list(body.prompt), TEXT)

    app.add_route("/v1/chat/completions", chat, ["POST"])
    app.add_route("/v1/completions", text, ["POST"])
