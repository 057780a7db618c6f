"""Stand-ins for predictors in an arena, as threads. Each replies with its own name."""

import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from threading import Event
from types import SimpleNamespace

from tests.support.hub import serving

COMPLETION_ID = "chatcmpl-" + "0" * 32


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.own.thawed.wait()
        self._answer(200, {})

    def do_POST(self):
        own, body = self.server.own, self.rfile.read(int(self.headers["Content-Length"] or 0))
        own.thawed.wait()
        if own.key and self.headers["Authorization"] != f"Bearer {own.key}":
            return self._answer(401, {"error": "No key."})
        if not self.path.endswith((":predict", "completions")):
            return self._answer(404, {"error": "No route."})
        own.bodies.append(fields := json.loads(body))
        if own.status != 200:
            return self._answer(own.status, {"error": f"{own.name} says {own.status}."})
        if self.path.endswith(":predict"):
            return self._answer(200, {"predictions": [{"model_output": f" {own.name}"}]})
        reply = {"id": COMPLETION_ID, "choices": [{"message": {"content": own.name * fields.get("repeat", 1)}}]}
        return self._stream(reply) if fields.get("stream") else self._answer(200, reply)

    def _start(self, status, headers):
        self.send_response(status)
        for name, value in {"X-Slipway-Revision": self.server.own.revision, **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def _answer(self, status, document):
        body = json.dumps(document).encode()
        self._start(status, {"Content-Type": "application/json", "Content-Length": len(body)})
        self.wfile.write(body)

    def _stream(self, reply):
        """Its pieces end in the middle of the ids."""
        self._start(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        data = f"data: {json.dumps(reply)}\n\n".encode() * 3 + b"data: [DONE]\n\n"
        for start in [*range(0, len(data), 17), len(data)]:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece := data[start : start + 17]), piece))
            Event().wait(0.002)


@contextmanager
def running_contestant(name, key=None):
    own = SimpleNamespace(name=name, key=key, revision="0123abcd", status=200, bodies=[], thawed=Event())
    own.thawed.set()
    with serving(_Handler, own=own) as own.origin:
        try:
            yield own
        finally:
            own.thawed.set()
