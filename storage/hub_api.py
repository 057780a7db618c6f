"""An `HfApi` whose requests Slipway sends itself.

`HfApi` takes no client: all instances share one, which lists a repo with no timeout, sleeps for any `Retry-After`,
and sends the token wherever a next page is said to be. So this module diverts Slipway's requests from that client.
"""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from huggingface_hub import HfApi, set_client_factory
from huggingface_hub.utils import _http, httpx  # type: ignore[attr-defined]  # httpx2 from version 2 on

# Takes a URL, and returns its JSON document and the URL of the next page.
GetPage = Callable[[str], tuple[Any, str | None]]

_active: ContextVar[tuple[str, GetPage]] = ContextVar("hub_api")
_install_lock = threading.Lock()


@contextmanager
def hub_api(endpoint: str, get_page: GetPage) -> Iterator[HfApi]:
    """Yields an `HfApi` whose requests go to `get_page`, in this thread and within the block."""
    with _install_lock:
        if not isinstance(factory := _http._GLOBAL_CLIENT_FACTORY, _Dispatcher):
            set_client_factory(_Dispatcher(factory))
    previous = _active.set((endpoint, get_page))
    try:
        yield HfApi(endpoint, token=False)
    finally:
        _active.reset(previous)


class _Dispatcher(httpx.BaseTransport):
    """Both huggingface_hub's client factory, and the transport of the clients that it makes."""

    def __init__(self, other_factory: Callable[[], httpx.Client]) -> None:
        self._other_client = cache(other_factory)

    def __call__(self) -> httpx.Client:
        return httpx.Client(transport=self, follow_redirects=True, timeout=None)

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        if not (active := _active.get(None)):  # another user of huggingface_hub in this process
            return self._other_client().send(request, stream=True, follow_redirects=False)
        if "/api/models/" not in request.url.path:  # the library's telemetry
            return httpx.Response(404)
        endpoint, get_page = active
        # httpx drops a default port, and the token goes only to the endpoint as it was written.
        document, next_url = get_page(str(request.url).replace(str(httpx.URL(endpoint)), endpoint, 1))
        headers = {"Link": f'<{next_url}>; rel="next"'} if next_url and document else {}
        return httpx.Response(200, content=json.dumps(_with_identifiers(document)), headers=headers)


def _with_identifiers(document: Any) -> Any:
    """Adds the keys that `HfApi` requires. Slipway reads neither, so a mirror may leave them out."""
    if isinstance(document, list):
        return [_with_identifiers(entry) for entry in document]
    return {"id": "", "oid": ""} | document if isinstance(document, dict) else document
