"""KServe's V1 protocol, and `:score`."""

from collections.abc import Awaitable
from typing import TYPE_CHECKING, Annotated, Any, Self

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from pydantic import ConfigDict, Discriminator, Field, Tag, model_validator

from serving.pace import Work
from serving.web import unsupported
from serving.web.parameters import Overrides, at_most
from serving.web.service import Service, server_timing
from submission.base_model import Model, Whole
from submission.prompts.prompt import Conversation, Message
from submission.settings.serving import LOGPROB_HEADER

if TYPE_CHECKING:
    from serving.predictor import Prediction, Predictor


_NEED_TEXT = {"top_logprobs": "text", "as_saved": "text"}


class _Conversation(Conversation):
    chat_history: Annotated[tuple[Message, ...], at_most("max_messages", "messages")] = ()


_Instance = Annotated[
    Annotated[str, Tag(":prompt")] | Annotated[_Conversation, Tag(":conversation")],
    Discriminator(lambda value: ":prompt" if isinstance(value, str) else ":conversation"),
]


class _Parameters(Overrides):
    model_config = ConfigDict(extra="forbid")

    candidates: bool = False


class _Predict(Model):
    model_config = ConfigDict(extra="ignore")

    instances: Annotated[list[_Instance], Field(min_length=1), at_most("max_instances", "instances")]
    parameters: _Parameters | None = None

    @model_validator(mode="before")
    @classmethod
    def _nothing_misplaced(cls, data: Any) -> Any:
        """KServe's clients add keys of their own, such as `id`. Those that ask for another answer are refused."""
        if isinstance(data, dict):
            if misplaced := [key for key in _Parameters.model_fields if data.get(key) is not None]:
                raise ValueError(f"{', '.join(misplaced)} must be given under parameters")
            unsupported.refuse_unsupported(unsupported.unsupported_in(data, unsupported.PREDICT))
        return data


class _Score(Model):
    text: str | None = None
    top_logprobs: Whole = Field(0, ge=0, le=1024)
    as_saved: bool = False
    conversations: Annotated[tuple[_Conversation, ...], at_most("max_instances", "conversations")] = ()
    chat_template: bool = False

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.text is None) == (not self.conversations):
            raise ValueError("give either text or conversations")
        needs = {"chat_template": "conversations"} if self.text is not None else _NEED_TEXT
        if idle := [key for key in needs if getattr(self, key)]:
            raise ValueError(f"{idle[0]} applies only to {needs[idle[0]]}")
        return self


def add_routes(app: FastAPI, service: Service) -> None:
    async def models(request: Request) -> JSONResponse:
        """KServe's clients read `models`, and OpenAI's `data`."""
        names = service.names_for(request)
        return JSONResponse({"models": names, "object": "list", "data": list(map(_listed, names))})

    async def ready(request: Request) -> JSONResponse:
        name = request.path_params["name"]
        if name.endswith((":predict", ":score")):
            raise HTTPException(405, headers={"Allow": "POST"})
        service.check_name(name, request)
        if obstacle := service.obstacle():
            return JSONResponse({"name": name, "ready": False, "error": obstacle}, 503)
        return JSONResponse({"name": name, "ready": True, **_listed(name)})

    async def predict(request: Request) -> JSONResponse:
        service.check_name(request.path_params["name"], request)
        body = await service.read(request, _Predict)
        asked = body.parameters or _Parameters()
        params = asked.applied_to(service.config.generation_params)
        predictions = await service.predict(
            request, list(body.instances), params, bool(asked.ignore_eos), asked.chat_template_kwargs
        )
        written = [
            prediction.best.reply.text
            if isinstance(instance, str) and not asked.candidates
            else _written(prediction, service.config.model_name, asked.candidates)
            for instance, prediction in zip(body.instances, predictions, strict=True)
        ]
        winners = [prediction.best for prediction in predictions]
        logprobs = ", ".join(f"{one.mean_logprob * one.reply.tokens:.3f};tokens={one.reply.tokens}" for one in winners)
        return JSONResponse({"predictions": written}, headers=server_timing(predictions) | {LOGPROB_HEADER: logprobs})

    async def score(request: Request) -> JSONResponse:
        service.check_name(request.path_params["name"], request)
        body = await service.read(request, _Score)

        def work(predictor: "Predictor") -> Awaitable[dict[str, Any]]:
            if body.text is None:
                return predictor.score_conversations(body.conversations, body.chat_template)
            return predictor.score_text(body.text, body.top_logprobs, body.as_saved)

        return JSONResponse(await service.run(request, work, Work(len(body.conversations) or 1)))

    app.add_route("/v1/models", models)
    app.add_route("/v1/models/{name}:predict", predict, ["POST"])
    app.add_route("/v1/models/{name}:score", score, ["POST"])
    app.add_route("/v1/models/{name}", ready)


def _listed(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "slipway"}


def _written(prediction: "Prediction", model_name: str, candidates: bool) -> dict[str, Any]:
    written: dict[str, Any] = {
        "model_output": prediction.best.reply.text,
        "model_input": prediction.prompt.text.string,
        "reward_input": prediction.best.reward_input,
        "model_name": model_name,
        "usage": prediction.usage,
    }
    if candidates:
        written["candidates"] = [{"text": one.reply.text, "score": one.score} for one in prediction.candidates]
    return written
