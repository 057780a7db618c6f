"""The routes of KServe's V1 protocol, and Slipway's own `:score` route."""

from collections.abc import Awaitable
from typing import TYPE_CHECKING, Annotated, Any, Self

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from pydantic import ConfigDict, Discriminator, Field, Tag, model_validator

from http_support.headers import CHANNEL_HEADER
from serving.datatypes import RequestOptions
from serving.predictor.latency import RequestSize
from serving.web import unsupported_fields
from serving.web.sampling_overrides import SamplingOverrides, max_items
from serving.web.service import PredictorService, server_timing
from submission.base_model import FrozenModel, Integer
from submission.prompts.prompt import Conversation, HistoryMessage
from submission.settings.serving import LOGPROB_HEADER

if TYPE_CHECKING:
    from serving.predictor.best_of_n import Prediction, Predictor


class _LimitedConversation(Conversation):
    chat_history: Annotated[tuple[HistoryMessage, ...], max_items("max_messages", "messages")] = ()


_Instance = Annotated[
    Annotated[str, Tag(":prompt")] | Annotated[_LimitedConversation, Tag(":conversation")],
    Discriminator(lambda value: ":prompt" if isinstance(value, str) else ":conversation"),
]


class _PredictParameters(SamplingOverrides):
    model_config = ConfigDict(extra="forbid")

    candidates: bool = False  # returns every candidate, not only the best


class _PredictRequest(FrozenModel):
    model_config = ConfigDict(extra="ignore")

    instances: Annotated[list[_Instance], Field(min_length=1), max_items("max_instances", "instances")]
    parameters: _PredictParameters | None = None

    @model_validator(mode="before")
    @classmethod
    def _reject_misplaced_keys(cls, data: Any) -> Any:
        """Refuses top-level keys that would change the answer. Others, such as KServe clients' `id`, are ignored."""
        if isinstance(data, dict):
            if misplaced := [key for key in _PredictParameters.model_fields if data.get(key) is not None]:
                raise ValueError(f"{', '.join(misplaced)} must be given under parameters")
            unsupported_fields.refuse_unsupported(data, unsupported_fields.PREDICT)
        return data


class _ScoreRequest(FrozenModel):
    text: str | None = None
    top_logprobs: Integer = Field(0, ge=0, le=1024)
    as_saved: bool = False  # also encodes and decodes the text with the unmodified tokenizer.json
    conversations: Annotated[tuple[_LimitedConversation, ...], max_items("max_instances", "conversations")] = ()
    chat_template: bool = False  # uses the model's chat template, not the submission's formatter

    @model_validator(mode="after")
    def _require_text_or_conversations(self) -> Self:
        if (self.text is None) == (not self.conversations):
            raise ValueError("give either text or conversations")
        if self.text is not None and self.chat_template:
            raise ValueError("chat_template applies only to conversations")
        if self.text is None and (self.top_logprobs or self.as_saved):
            raise ValueError(f"{'top_logprobs' if self.top_logprobs else 'as_saved'} applies only to text")
        return self


def add_routes(app: FastAPI, service: PredictorService) -> None:
    async def models(request: Request) -> JSONResponse:
        """Lists the model's names twice: KServe's clients read `models`, and OpenAI's read `data`."""
        names = service.names_for(request)
        return JSONResponse({"models": names, "object": "list", "data": list(map(_model_entry, names))})

    async def ready(request: Request) -> JSONResponse:
        name = request.path_params["name"]
        if name.endswith((":predict", ":score")):
            raise HTTPException(405, headers={"Allow": "POST"})
        service.require_known_name(name, request)
        if reason := service.reason_to_fail_over() if CHANNEL_HEADER in request.headers else service.unready_reason():
            return JSONResponse({"name": name, "ready": False, "error": reason}, 503)
        return JSONResponse({"name": name, "ready": True, **_model_entry(name)})

    async def predict(request: Request) -> JSONResponse:
        service.require_known_name(request.path_params["name"], request)
        body = await service.parse_body(request, _PredictRequest)
        parameters = body.parameters or _PredictParameters()
        params = parameters.apply_to(service.config.generation_params)
        reports_logprob = LOGPROB_HEADER in request.headers
        options = RequestOptions(
            bool(parameters.ignore_eos), parameters.chat_template_kwargs, reports_logprob=reports_logprob
        )
        predictions = await service.predict(request, list(body.instances), params, options)
        result = [
            prediction.best.reply.text
            if isinstance(instance, str) and not parameters.candidates
            else _prediction_json(prediction, service.config.model_name, parameters.candidates)
            for instance, prediction in zip(body.instances, predictions, strict=True)
        ]
        return JSONResponse({"predictions": result}, headers=server_timing(predictions) | _logprob_header(predictions))

    async def score(request: Request) -> JSONResponse:
        service.require_known_name(request.path_params["name"], request)
        body = await service.parse_body(request, _ScoreRequest)

        def work(predictor: "Predictor") -> Awaitable[dict[str, Any]]:
            if body.text is None:
                return predictor.score_conversations(body.conversations, body.chat_template)
            return predictor.score_text(body.text, body.top_logprobs, body.as_saved)

        return JSONResponse(await service.run_queued(request, work, RequestSize(len(body.conversations) or 1)))

    app.add_route("/v1/models", models)
    app.add_route("/v1/models/{name}:predict", predict, ["POST"])
    app.add_route("/v1/models/{name}:score", score, ["POST"])
    app.add_route("/v1/models/{name}", ready)


def _model_entry(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "slipway"}


def _logprob_header(predictions: "list[Prediction]") -> dict[str, str]:
    """Describes each winner, unless the engine was spared the work."""
    entries = [
        f"{best.mean_logprob * best.reply.tokens:.3f};tokens={best.reply.tokens}"
        for best in (prediction.best for prediction in predictions)
        if best.mean_logprob is not None
    ]
    return {LOGPROB_HEADER: ", ".join(entries)} if len(entries) == len(predictions) else {}


def _prediction_json(prediction: "Prediction", model_name: str, candidates: bool) -> dict[str, Any]:
    result: dict[str, Any] = {
        "model_output": prediction.best.reply.text,
        "model_input": prediction.prompt.text.string,
        "reward_input": prediction.best.reward_input,
        "model_name": model_name,
        "usage": prediction.usage,
    }
    if candidates:
        result["candidates"] = [{"text": one.reply.text, "score": one.score} for one in prediction.candidates]
    return result
