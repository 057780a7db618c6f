"""HTTP requests to the Hub, with retries and range reads that resume. The token goes only to the Hub's own host."""

import random
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar
from urllib.parse import urljoin, urlsplit

import requests
from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from storage.objects import is_loopback
from submission.errors import SlipwayError

# With the waits below, a preview gives up after about 4 s and a build after about a minute.
QUICK_ATTEMPTS = 5
PATIENT_ATTEMPTS = 10
FIRST_WAIT = 0.25
# The seconds allowed for connecting, and for each read.
TIMEOUT = (10, 60)

_MAX_WAIT_SECONDS = 15
# The Hub's rate limit resets every five minutes.
_MAX_RETRY_AFTER_SECONDS = 310
_MAX_REDIRECTS = 10
# Reading past a gap this small is quicker than a new request.
_MAX_SKIP_BYTES = 2**20
_PIECE = 2**18

_Result = TypeVar("_Result")
_ToError = Callable[[requests.Response], SlipwayError]


class TransientError(Exception):
    def __init__(self, reason: str, wait: float = 0) -> None:
        super().__init__(reason)
        self.wait = wait


class Transport:
    def __init__(self, endpoint: str, token: str | None, stop: threading.Event | None = None) -> None:
        self.endpoint = endpoint
        self.ignores_ranges = False
        self._token = token
        self._attempts = PATIENT_ATTEMPTS if stop else QUICK_ATTEMPTS
        self._stop = stop or threading.Event()
        self._session = requests.Session()
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=64))

    def retrying(self, label: str, action: Callable[..., _Result], *arguments: object) -> _Result:
        """Runs `action`, and retries it after each `TransientError`. The final error names `label`."""
        retry = Retrying(
            retry=retry_if_exception_type(TransientError),
            stop=stop_after_attempt(self._attempts),
            wait=_wait_seconds,
            sleep=self._sleep,
            reraise=True,
        )
        try:
            return retry(action, *arguments)
        except TransientError as fault:
            raise SlipwayError(
                f"Cannot read {label} from {_host(self.endpoint)} after {self._attempts} tries: {fault}. "
                "Check the network and the Hub's status, and retry."
            ) from None

    def get(self, url: str, headers: dict[str, str] | None = None) -> requests.Response:
        """Sends one request, following redirects. Returns a success or a permanent error, with its body unread."""
        for hop in range(_MAX_REDIRECTS):
            response = self._send(url, headers or {})
            if not response.is_redirect:
                _raise_if_transient(response, redirected=hop > 0, from_hub=_same_origin(url, self.endpoint))
                return response
            url = urljoin(url, response.headers["Location"])
            response.close()
        raise SlipwayError(f"{_host(self.endpoint)} redirects in a loop. Check HF_ENDPOINT and any proxy.")

    def _send(self, url: str, headers: dict[str, str]) -> requests.Response:
        try:
            return self._session.get(
                url,
                proxies={"no_proxy": str(urlsplit(url).hostname)} if is_loopback(url) else {},
                headers=headers,
                auth=self._authorize,
                stream=True,
                allow_redirects=False,
                timeout=TIMEOUT,
            )
        except ValueError:
            raise SlipwayError(f"Cannot ask {_host(url)}: the address is not valid. Check HF_ENDPOINT.") from None
        except OSError as error:  # includes every error of requests
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise SlipwayError(
                    f"The certificate of {_host(url)} is not trusted. Behind a proxy, set REQUESTS_CA_BUNDLE."
                ) from None
            raise to_transient_error(error) from None

    def _authorize(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self._token and _same_origin(request.url or "", self.endpoint):
            request.headers["Authorization"] = f"Bearer {self._token}"
        return request

    def _sleep(self, seconds: float) -> None:
        if self._stop.wait(seconds):
            raise SlipwayError("The build was stopped.")


class RangeReader:
    """Reads a remote file sequentially on one connection. After a failure it resumes at the byte where it stopped."""

    def __init__(self, transport: Transport, url: str, label: str, size: int, to_error: _ToError) -> None:
        self._transport, self._url, self._label, self._size, self._to_error = transport, url, label, size, to_error
        self._response: requests.Response | None = None
        # The open response delivers the bytes from `_position` to `_end`.
        self._position = self._end = self._expected_end = 0

    def expect(self, end: int) -> None:
        self._expected_end = min(end, self._size)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        # Each piece has its own retries, so a transfer survives any number of failures while it makes progress.
        while buffer:
            piece = self._transport.retrying(self._label, self._read, offset, len(buffer))
            buffer[: len(piece)] = piece
            buffer, offset = buffer[len(piece) :], offset + len(piece)

    def close(self) -> None:
        if self._response is not None:
            self._response.close()
        self._response = None

    def _read(self, offset: int, size: int) -> bytes:
        ahead = offset - self._position
        can_reuse = ahead >= 0 and offset < self._end and (ahead <= _MAX_SKIP_BYTES or self._transport.ignores_ranges)
        if self._response is None or not can_reuse:
            self._request(offset, max(offset + size, self._expected_end))
        while self._position < offset:
            self._read_piece(offset - self._position)
        return self._read_piece(size)

    def _read_piece(self, size: int) -> bytes:
        assert self._response is not None
        try:  # `iter_content` would discard the bytes that arrived just before a fault
            piece: bytes = self._response.raw.read(min(size, _PIECE, self._end - self._position))
        except Exception as error:  # requests does not wrap the errors of `raw`
            self.close()
            raise to_transient_error(error) from None
        if not piece:
            self.close()
            raise TransientError(f"the answer ended early, at byte {self._position:,}")
        self._position += len(piece)
        return piece

    def _request(self, start: int, end: int) -> None:
        self.close()
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        self._response = self._transport.get(self._url, headers)
        try:
            self._position, self._end = self._response_range(self._response, start, end)
        except Exception:
            self.close()
            raise

    def _response_range(self, response: requests.Response, start: int, end: int) -> tuple[int, int]:
        if not response.ok:
            raise self._to_error(response)
        if response.headers.get("Content-Encoding", "identity") != "identity":
            raise SlipwayError(f"{self._label} arrives compressed, against what was asked. Check the proxy in between.")
        if response.status_code != 206:
            self._check_size(response.headers.get("Content-Length", ""))
            self._transport.ignores_ranges |= end - start < self._size
            return 0, self._size
        span = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", response.headers.get("Content-Range", ""))
        if not span or not int(span[1]) <= start <= int(span[2]):
            raise TransientError("the answer holds other bytes than those asked for")
        self._check_size(span[3])
        return int(span[1]), int(span[2]) + 1

    def _check_size(self, size: str) -> None:
        if size.isdecimal() and int(size) != self._size:
            raise TransientError(f"the server has {int(size):,} bytes of it, but lists {self._size:,}")


def to_transient_error(error: BaseException) -> TransientError:
    """Converts a network error. Only its root cause is quoted, since its own text can contain a signed URL."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    if isinstance(error, TimeoutError):
        return TransientError("it timed out")
    return TransientError((getattr(error, "strerror", None) or "the connection broke").lower())


def _raise_if_transient(response: requests.Response, redirected: bool, from_hub: bool) -> None:
    status = response.status_code
    is_hub_error = from_hub and ("X-Error-Code" in response.headers or "X-Error-Message" in response.headers)
    # An expired signed URL is refused, and starting again at the Hub gives a fresh one.
    expired = redirected and status in (400, 401, 403, 410) and not is_hub_error
    if expired or status in (408, 429) or (status >= 500 and status != 501):
        response.close()
        wait = _retry_after(response)
        if wait > _MAX_RETRY_AFTER_SECONDS:
            raise SlipwayError(f"{_host(response.url)} answers HTTP {status}, and asks to retry in {wait:.0f} s.")
        raise TransientError(f"{_host(response.url)} answers HTTP {status}", wait)


def _retry_after(response: requests.Response) -> float:
    # RateLimit gives the requests that remain (r) and the seconds until the reset (t). It explains a 429 only if r=0.
    reset = re.search(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d+)", response.headers.get("RateLimit", ""))
    if reset and response.status_code == 429:
        return float(reset[1])
    value = response.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", value):
        return float(value)
    with suppress(ValueError):
        return parsedate_to_datetime(value).timestamp() - time.time()
    return 0


def _wait_seconds(state: RetryCallState) -> float:
    fault = state.outcome.exception() if state.outcome else None
    backoff = wait_exponential(FIRST_WAIT, _MAX_WAIT_SECONDS)(state) + random.uniform(0, FIRST_WAIT)
    return max(backoff, fault.wait if isinstance(fault, TransientError) else 0)


def _same_origin(url: str, other: str) -> bool:
    return urlsplit(url.lower())[:2] == urlsplit(other.lower())[:2]


def _host(url: str) -> str:
    return url.partition("://")[2].partition("/")[0].rpartition("@")[2] or url
