"""A stand-in for `python -m serving` that misbehaves on request. It has no model.

In a test: `with FakePredictor("status:503*2,healthy") as server`, then `server.url`. As a process, in place of the
predictor: `python -m tests.support.fake_predictor --behaviour hang --port 8080`.

A script is a comma-separated list of `behaviour[:argument][*times]`, one a `:predict` request; its last entry repeats.
The behaviours are the `do_` methods of `Reply`, and two that concern the whole server: `never_ready`, and `scrambled`
(sound replies, a huge perplexity).
"""

import argparse
import json
import os
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPLY = "There is soup on the stove, and the bread is still warm."


class Reply:
    """The ways to answer one request."""

    def __init__(self, handler, request):
        self.handler, self.server, self.request = handler, handler.server, request

    def do_healthy(self, text=REPLY, seconds=0.0, **headers):
        instance = self.request["instances"][0]
        prediction = text if isinstance(instance, str) else self.prediction(instance, text)
        shares = {"queue": 0, "prefill": 0.2, "decode": 0.8, "reward": 0}
        timing = ", ".join(f"{phase};dur={1000 * seconds * share:.1f}" for phase, share in shares.items())
        self.handler.send(200, {"predictions": [prediction]}, {"Server-Timing": timing, **headers})

    do_scrambled = do_never_ready = do_healthy

    def do_slow(self, seconds="1"):
        self.server.closing.wait(float(seconds))
        self.do_healthy(seconds=float(seconds))

    def do_serial(self, seconds="0.1"):
        """Slow, and one at a time."""
        with self.server.engine:
            self.do_slow(seconds)

    def do_hang(self):
        self.server.closing.wait()

    def do_trickle(self):
        """Never silent for long, and never done."""
        self.handler.begin(200, 10**6)
        while not self.server.closing.wait(0.02):
            self.handler.wfile.write(b" ")

    def do_flood(self):
        self.handler.begin(200, 1 << 40)
        while not self.server.closing.is_set():
            self.handler.wfile.write(b" " * (1 << 20))

    def do_disconnect(self):
        self.handler.close_connection = True

    def do_cut_off(self):
        self.handler.begin(200, 1000)
        self.handler.wfile.write(b'{"predictions": [')
        self.handler.close_connection = True

    def do_crash(self):
        """Only for a stand-in that has a process of its own."""
        print("fake predictor: crashing", flush=True)
        os._exit(1)

    def do_status(self, code="500"):
        headers = {"Retry-After": "1"} if code == "429" else {"Location": "/moved"} if code == "307" else {}
        self.handler.send(int(code), {"error": "the engine is not well"}, headers)

    def do_wrong_shape(self):
        self.handler.send(200, {"predictions": [{"model_output": None}]})

    def do_body(self):
        """Whatever is in `server.body`."""
        self.handler.send(200, self.server.body)

    def do_wrong_revision(self):
        self.do_healthy(**{"X-Slipway-Revision": "0ldc0de0"})

    def do_empty(self):
        self.do_healthy(" ")

    def do_repeat(self):
        self.do_healthy("the " * 30)

    def prediction(self, instance, text):
        prompt = "".join(f"{turn['sender']}: {turn['message']}\n" for turn in instance["chat_history"])
        prediction = {
            "model_output": text,
            "model_input": f"{instance.get('memory', '')}\n{prompt}{instance.get('bot_name')}:",
            "reward_input": None,
            "model_name": self.server.name,
            "usage": {"prompt_tokens": len(prompt.split()), "completion_tokens": len(text.split())},
        }
        if self.request.get("parameters", {}).get("candidates"):
            prediction["candidates"] = [{"text": "Not today.", "score": -2.5}, {"text": text, "score": -0.5}]
        return prediction


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):  # the client gave up
            super().handle()

    def log_message(self, *_):
        pass

    def begin(self, status, length, headers=None):
        self.send_response(status)
        usual = {"Content-Type": "application/json", "X-Slipway-Revision": self.server.revision}
        for name, value in (usual | {"Content-Length": str(length)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()

    def send(self, status, body, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.begin(status, len(data), headers)
        self.wfile.write(data)

    @property
    def name(self):
        return self.headers.get("X-Slipway-Channel", self.server.name)

    def do_GET(self):
        name, ready = self.name, self.server.script[0] != "never_ready"
        if self.path == "/v1/models":
            self.send(200, {"models": [name]})
        elif self.path.partition("?")[0] == "/ready":  # as an engine
            self.send(200, {})
        elif self.path == "/metrics":
            self.send(
                200, f"slipway_ready 1\nslipway_idle_seconds {time.monotonic() - self.server.last_use}\n".encode()
            )
        elif self.path == f"/v1/models/{name}":
            self.send(200 if ready else 503, {"name": name, "ready": ready})
        else:
            self.send(404, {"error": f"no route {self.path}"})

    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if server.api_key and self.headers["Authorization"] != f"Bearer {server.api_key}":
            self.send(401, {"error": "a valid API key is needed"})
        elif self.path == f"/v1/models/{server.name}:score" and server.scores:
            server.scored.append(request["text"])
            self.send(200, {"perplexity": server.perplexity, "tokens": len(request["text"].split())})
        elif self.path == f"/v1/models/{self.name}:predict":
            behaviour, *arguments = server.next_behaviour(request, self.headers).split(":", 1)
            try:
                getattr(Reply(self, request), f"do_{behaviour}")(*arguments)
            finally:
                with server.lock:
                    server.in_flight -= 1
        else:
            self.send(404, {"error": f"no route {self.path}"})


class FakePredictor(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, script="healthy", name="fake", revision="abcd1234", api_key=None, listener=None):
        super().__init__(("127.0.0.1", 0), Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener or socket.create_server(("127.0.0.1", 0))
        self.server_activate()
        self.script = parse_script(script)
        self.name, self.revision, self.api_key = name, revision, api_key
        self.perplexity = 48_000.0 if self.script[0] == "scrambled" else 12.5
        self.scores, self.body = True, b""
        self.requests, self.request_headers, self.scored = [], [], []
        self.last_use = time.monotonic()
        self.in_flight = self.most_in_flight = 0
        self.lock, self.engine, self.closing = threading.Lock(), threading.Lock(), threading.Event()
        self.url = f"http://127.0.0.1:{self.socket.getsockname()[1]}/v1/models/{name}:predict"

    def next_behaviour(self, request, headers):
        with self.lock:
            self.requests.append(request)
            self.request_headers.append(headers)
            self.in_flight, self.last_use = self.in_flight + 1, time.monotonic()
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
            return self.script[min(len(self.requests), len(self.script)) - 1]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


def parse_script(text):
    script = []
    for entry in text.split(","):
        step, _, times = entry.strip().partition("*")
        name, colon, argument = step.partition(":")
        name = name.replace("-", "_")
        if not hasattr(Reply, f"do_{name}"):
            raise ValueError(f"no behaviour is called {name}")
        script += [name + colon + argument] * int(times or 1)
    return script


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--behaviour", default="healthy")
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--fd", type=int)
    arguments, _ = parser.parse_known_args()  # --host among them: the stand-in listens on loopback only
    config = json.loads(os.environ.get("SLIPWAY_PREDICTOR", "{}"))
    inherited = arguments.fd is not None
    listener = socket.socket(fileno=arguments.fd) if inherited else socket.create_server(("127.0.0.1", arguments.port))
    identity = {key: config[key] for key in ("name", "revision") if key in config}
    server = FakePredictor(
        arguments.behaviour, **identity, api_key=os.environ.get("SLIPWAY_API_KEY"), listener=listener
    )
    print(f"fake predictor: {arguments.behaviour} at {server.url}", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    main()
