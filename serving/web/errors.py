"""Conversion of exceptions to HTTP error responses. No error quotes a chat message, so all are safe to log."""

import asyncio
import logging
import traceback
from collections.abc import Mapping

from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.requests import ClientDisconnect

from http_support.request_limits import RequestAbortedError
from http_support.responses import CLIENT_CLOSED_REQUEST, error_body
from serving.errors import EngineDownError
from submission.errors import RefusedError, SlipwayError

log = logging.getLogger(__name__)

# The ASGI scope key for a stream's real status, when it fails after its 200 has been sent.
STREAM_STATUS_KEY = "slipway.status"
_MAX_PROBLEMS_SHOWN = 5


class HttpError(Exception):
    def __init__(self, status: int, text: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(text)
        self.status, self.headers = status, headers

    def response(self, path: str) -> JSONResponse:
        return JSONResponse(error_body(path, self.status, str(self)), self.status, self.headers)


def describe_validation_error(error: ValidationError) -> str:
    problems = []
    for problem in error.errors(include_input=False, include_url=False)[:_MAX_PROBLEMS_SHOWN]:
        # A union's branches are tagged with a leading colon, and do not appear in the request.
        steps = [step for step in problem["loc"] if not str(step).startswith(":")]
        field = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:60]}" for step in steps)
        problems.append(f"{field.lstrip('.') or 'The body'}: {problem['msg'].removeprefix('Value error, ')}")
    more = error.error_count() - len(problems)
    return "; ".join(problems) + (f"; and {more} more." if more else ".")


def as_http_error(error: BaseException) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, RequestAbortedError):
        return HttpError(error.status, str(error), error.headers)
    if isinstance(error, ClientDisconnect):
        return HttpError(CLIENT_CLOSED_REQUEST, "The client disconnected.")
    if isinstance(error, asyncio.CancelledError):
        return HttpError(503, "The predictor shut down before it could answer.")
    if isinstance(error, RefusedError):
        return HttpError(400, str(error))
    if isinstance(error, SlipwayError):
        log.error("%s", type(error).__name__)
        return HttpError(503 if isinstance(error, EngineDownError) else 500, str(error))
    # The exception's message is left out, since it might quote a chat message.
    log.error("%s at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return HttpError(500, f"The predictor failed with {type(error).__name__}. Its log says where.")
