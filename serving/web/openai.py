"""OpenAI's chat and text completions, through the submission's formatter and best-of-N."""

import json
import time
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from serving.web.errors import HttpError
from serving.web.parameters import Overrides, at_most, listed
from serving.web.service import Service, server_timing
from submission.model import Model, Whole
from submission.prompt import INSTRUCTING, Chat, Conversation, Name, Turn
from submission.spec import GenerationParams

if TYPE_CHECKING:
    from serving.predictor import Prediction

Json = dict[str, Any]

# Ignoring these would give an answer of another kind than the one asked for.
_UNSUPPORTED = ("tools", "functions", "logprobs", "logit_bias", "echo", "suffix", "audio")


def _flattened(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only text parts are supported")
    return "".join(part["text"] for part in content)


class _Message(Model):
    model_config = ConfigDict(extra="ignore")

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_flattened)] = ""
    name: Name | None = None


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
    messages: Annotated[list[_Message], Field(min_length=1), at_most("max_messages", "messages")]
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
    async def complete(request: Request, body: _Completion, instances: list[Conversation | str]) -> "list[Prediction]":
        service.check_name(body.model or service.config.name)
        params = body.applied_to(service.config.generation_params)
        return await service.predict(request, instances, params, body.ignore_eos, body.chat_template_kwargs)

    async def chat(request: Request) -> Response:
        body = await service.read(request, _Chat)
        predictions = await complete(request, body, [body.conversation()])
        key, kind = ("delta", "chat.completion.chunk") if body.stream else ("message", "chat.completion")

        def content(text: str | None) -> Json:
            # The space after a template's "Name:" is no part of what was said.
            return {key: {} if text is None else {"role": "assistant", "content": text.strip()}}

        return _response(body, _envelope("chatcmpl", kind, body.model or service.config.name), predictions, content)

    async def text(request: Request) -> Response:
        body = await service.read(request, _Text)
        predictions = await complete(request, body, list(body.prompt))
        envelope = _envelope("cmpl", "text_completion", body.model or service.config.name)
        return _response(body, envelope, predictions, lambda text: {"text": text or ""})

    app.add_route("/v1/chat/completions", chat, ["POST"])
    app.add_route("/v1/completions", text, ["POST"])


def _envelope(prefix: str, kind: str, model: str) -> Json:
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def _response(
    body: _Completion, envelope: Json, predictions: "list[Prediction]", content: Callable[[str | None], Json]
) -> Response:
    """The `n` best candidates of each prediction. A stream carries each whole, since none is known to win earlier."""
    # At temperature 0 there is one candidate, which stands for all.
    replies = [one.candidates[rank % len(one.candidates)].reply for one in predictions for rank in range(body.n or 1)]
    usage = {key: sum(one.usage[key] for one in predictions) for key in ("prompt_tokens", "completion_tokens")}
    usage["total_tokens"] = sum(usage.values())
    headers = server_timing(predictions)

    def choice(index: int, text: str | None, finished: bool) -> Json:
        reason = "stop" if replies[index].stopped else "length"
        return {"index": index, **content(text), "logprobs": None, "finish_reason": reason if finished else None}

    if not body.stream:
        choices = [choice(index, reply.text, True) for index, reply in enumerate(replies)]
        return JSONResponse({**envelope, "choices": choices, "usage": usage}, headers=headers)
    chunks = [
        {**envelope, "choices": [part]}
        for index, reply in enumerate(replies)
        for part in (choice(index, reply.text, False), choice(index, None, True))
    ]
    if (body.stream_options or {}).get("include_usage"):
        chunks.append({**envelope, "choices": [], "usage": usage})
    events = "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])
    return Response(events, headers=headers, media_type="text/event-stream")
