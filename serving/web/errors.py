"""Failures as HTTP replies. None quotes a message's text, so they are safe to log."""

from collections.abc import Mapping

from fastapi.responses import JSONResponse
from pydantic import ValidationError

OPENAI_PATHS = ("/v1/chat/completions", "/v1/completions")
_SHOWN_PROBLEMS = 5
_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class HttpError(Exception):
    def __init__(self, status: int, text: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(text)
        self.status, self.headers = status, headers

    def response(self, path: str) -> JSONResponse:
        """In the shape that the route's clients read."""
        if path not in OPENAI_PATHS:
            return JSONResponse({"error": str(self)}, self.status, self.headers)
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        error = {"message": str(self), "type": kind, "param": None, "code": None}
        return JSONResponse({"error": error}, self.status, self.headers)


def describe(error: ValidationError) -> str:
    problems = []
    for problem in error.errors(include_input=False, include_url=False)[:_SHOWN_PROBLEMS]:
        # A union's branches are tagged with a leading colon, and are no part of the request.
        steps = [step for step in problem["loc"] if not str(step).startswith(":")]
        place = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:60]}" for step in steps)
        problems.append(f"{place.lstrip('.') or 'The body'}: {problem['msg'].removeprefix('Value error, ')}")
    more = error.error_count() - len(problems)
    return "; ".join(problems) + (f"; and {more} more." if more else ".")
