"""A loopback proxy in front of a real S3 server, with faults that a test switches on.

with running_s3_proxy(minio) as proxy:
    store = open_store(uri, proxy.access)
    proxy.fail(503, method="PUT", times=2)
"""

import http.client
import re
import threading
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit

from storage.store import open_store
from tests.support.hub import reset_connection, serving

_CODES = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown", 507: "XMinioStorageFull"}


@dataclass
class Request:
    method: str
    # With its query, unquoted.
    path: str
    # The bytes of the request's body, and of the answer's.
    received: int
    sent: int = 0


@dataclass
class Fault:
    """`kind` is an HTTP status; `reset`, before S3 sees the request; `lost`, after S3 has acted on it; `stall`, until
    `heal`; or a function to call before the request goes on. It strikes `times` requests whose path holds `path`.
    """

    kind: object
    method: str = ""
    path: str = ""
    times: float = 1


class S3Proxy:
    def __init__(self, upstream):
        self.upstream = self.access = upstream
        self.requests: list[Request] = []
        self.faults: list[Fault] = []
        # While True, every connection is dropped.
        self.down = False
        # While True, no bytes can be stored; reading and deleting go on. Deleting weights makes room.
        self.full = False
        # Keys that hold this text are refused one by one, inside a batch deletion that succeeds as a whole.
        self.undeletable: str | None = None
        self._lock = threading.Lock()
        self._healed = threading.Event()

    def fail(self, kind, **options) -> Fault:
        self._healed.clear()
        self.faults.append(fault := Fault(kind, **options))
        return fault

    def heal(self):
        self.faults.clear()
        self.down, self.full, self.undeletable = False, False, None
        self._healed.set()

    def _strike(self, request):
        if self.down or (self.full and request.method == "PUT"):
            return "reset" if self.down else 507
        with self._lock:
            for fault in self.faults:
                if fault.times > 0 and fault.method in ("", request.method) and fault.path in request.path:
                    fault.times -= 1
                    return fault.kind
        return None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        proxy, body = self.server.proxy, self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.record = Request(self.command, unquote(self.path), len(body))
        proxy.requests.append(self.record)
        fault = proxy._strike(self.record)
        if fault == "stall":
            proxy._healed.wait()
        if fault in ("reset", "stall"):
            return reset_connection(self)
        if isinstance(fault, int):
            return self._xml(fault, f"<Error>{_reason(_CODES.get(fault, 'InternalError'))}</Error>")
        if callable(fault):
            fault()
        if proxy.undeletable and urlsplit(self.path).query.startswith("delete"):
            return self._delete_some(proxy, body)
        if urlsplit(self.path).query.startswith("delete") and b".safetensors" in body:
            proxy.full = False
        answer = self._forward(proxy, body)
        return reset_connection(self) if fault == "lost" else self._answer(*answer)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def _forward(self, proxy, body):
        """The Host header goes on unchanged, since it is signed."""
        with closing(http.client.HTTPConnection(urlsplit(proxy.upstream.endpoint).netloc, timeout=120)) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers))
            reply = upstream.getresponse()
            return reply.status, reply.getheaders(), reply.read()

    def _delete_some(self, proxy, body):
        keys = re.findall(r"<Key>(.*?)</Key>", body.decode())
        bucket = open_store(f"s3:/{urlsplit(self.path).path}", proxy.upstream)
        bucket.delete([key for key in keys if proxy.undeletable not in key])
        errors = [
            f"<Error><Key>{key}</Key>{_reason('AccessDenied')}</Error>" for key in keys if proxy.undeletable in key
        ]
        self._xml(200, f"<DeleteResult>{''.join(errors)}</DeleteResult>")

    def _xml(self, status, text):
        self._answer(status, [("Content-Type", "application/xml")], text.encode())

    def _answer(self, status, headers, body):
        headers = {
            name.lower(): value for name, value in headers if name.lower() not in ("transfer-encoding", "connection")
        }
        if self.command == "HEAD":
            body = b""
        else:
            headers["content-length"] = len(body)
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.record.sent = len(body)
        self.wfile.write(body)


def _reason(code):
    return f"<Code>{code}</Code><Message>a switched-on fault</Message>"


@contextmanager
def running_s3_proxy(upstream):
    """`upstream` is the `S3Access` of a server; `proxy.access` reaches it through the proxy."""
    proxy = S3Proxy(upstream)
    with serving(_Handler, proxy=proxy) as url:
        proxy.access = replace(upstream, endpoint=url)
        try:
            yield proxy
        finally:
            proxy.heal()
