"""Sends single HTTP requests, for probes and metrics."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from storage.store import is_loopback
from targets.processes import LOOPBACK

if TYPE_CHECKING:
    from requests import Response


def send(
    url: str, timeout: float, headers: Mapping[str, str] | None = None, method: str = "GET", **options: Any
) -> "Response":
    """Sends on a new connection, with no redirects, and no proxy or .netrc for loopback. A failure is an OSError."""
    import requests  # it is slow to import, and most commands send no request

    with requests.Session() as session:
        session.trust_env = not is_loopback(url)
        return session.request(method, url, headers=headers, timeout=timeout, allow_redirects=False, **options)


def answers(url: str, timeout: float = 10) -> bool:
    try:
        return send(url, timeout).ok
    except OSError:
        return False


def local_status(port: int, path: str, timeout: float = 2) -> int | None:
    """Returns the HTTP status from a server on this machine, or None if it does not answer in time."""
    try:
        with send(f"http://{LOOPBACK}:{port}{path}", timeout, stream=True) as response:
            return response.status_code
    except OSError:
        return None
