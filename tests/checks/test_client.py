import json
import os
import socket
import ssl
import subprocess
import sys

import pytest
import requests

from checks.client import HttpEndpoint, RequestError, _proxy_for, predict
from submission.errors import RefusedError, SlipwayError
from tests.support.fake_predictor import REPLY, FakePredictor

HELLO = {"chat_history": [{"sender": "User", "message": "Hello"}], "bot_name": "Bot"}


def test_a_prediction_with_and_without_candidates():
    with FakePredictor() as server:
        endpoint = HttpEndpoint(server.url, server.revision)
        plain, full = predict(endpoint, HELLO), predict(endpoint, HELLO, candidates=True)
        assert predict(endpoint, "A finished prompt")["model_output"] == REPLY
    assert (plain["model_output"], plain["model_name"], "candidates" in plain) == (REPLY, "fake", False)
    assert full["candidates"][1] == {"text": REPLY, "score": -0.5}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not JSON: it has no body"),
        (b"<html>\x1b[2J\xff</html>", r"not JSON: <html>\x1b[2J"),
        (b"[" * 5000, "not JSON"),
        (b'{"predictions": [{"model_output": "\\ud800"}]}', "not JSON"),
        ([1], "the reply is [1], but should be an object"),
        ({"outputs": []}, 'predictions is missing from {"outputs": []}'),
        ({"predictions": []}, "predictions is [], but should hold one prediction"),
        ({"predictions": ["text"]}, 'predictions[0] is "text"'),
        ({"predictions": [{"model_output": ["a"]}]}, 'predictions[0].model_output is ["a"]'),
        ({"predictions": [{"model_output": "a", "usage": {"prompt_tokens": "9"}}]}, 'usage.prompt_tokens is "9"'),
    ],
)
def test_a_wrong_shape_names_the_field_and_what_was_there(body, words):
    with FakePredictor("body") as server, pytest.raises(RequestError) as caught:
        server.body = body
        predict(HttpEndpoint(server.url, server.revision), HELLO)
    assert caught.value.kind == "wrong_shape"
    assert words in str(caught.value)
    assert str(caught.value).isprintable()


def test_nothing_listening():
    with (
        socket.socket() as held,
        pytest.raises(SlipwayError, match=r"cannot connect to 127.0.0.1:\d+ \(connection ref"),
    ):
        held.bind(("127.0.0.1", 0))
        predict(HttpEndpoint(f"http://127.0.0.1:{held.getsockname()[1]}/v1/models/m:predict", None), HELLO)


def test_the_key_and_extra_headers_are_sent_and_never_shown():
    with FakePredictor(api_key="s3cret") as server:
        endpoint = HttpEndpoint(server.url, None, "s3cret", {"Host": "models.example"})
        predict(endpoint, HELLO)
        predict(HttpEndpoint(server.url, None, "other", {"authorization": "Bearer s3cret"}), HELLO)
        with pytest.raises(SlipwayError, match="HTTP 401"):
            predict(HttpEndpoint(server.url, None), HELLO)
        with pytest.raises(RefusedError, match="line break") as caught:
            predict(HttpEndpoint(server.url, None, "s3cret\n"), HELLO)
    assert server.request_headers[0]["Host"] == "models.example"
    assert "s3cret" not in repr(endpoint) + str(caught.value)


def test_tls_is_verified_with_the_given_context(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    arguments = ["subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*make.split(), *arguments], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    listener = context.wrap_socket(socket.create_server(("127.0.0.1", 0)), server_side=True)
    with FakePredictor(listener=listener) as server:
        url = server.url.replace("http:", "https:")
        trusting = ssl.create_default_context(cafile=certificate)
        assert predict(HttpEndpoint(url, None, ssl_context=trusting), HELLO)["model_output"] == REPLY
        with pytest.raises(SlipwayError, match="certificate verify failed"):
            predict(HttpEndpoint(url, None), HELLO)


def test_a_proxy_is_for_other_hosts_only(monkeypatch):
    monkeypatch.setenv("http_proxy", "http://proxy.example:3128")
    monkeypatch.setenv("no_proxy", "inside.example")
    hosts = ["127.0.0.1:80", "localhost", "[::1]", "m.inside.example", "outside.example", "127.example"]
    assert [_proxy_for(f"http://{host}/") for host in hosts] == [None] * 4 + ["http://proxy.example:3128"] * 2


def test_the_stand_in_takes_the_predictors_command_line(root):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/models/m-v1"
        command = [sys.executable, "-m", "tests.support.fake_predictor", "--behaviour", "empty", "--model", "s3://b/m/"]
        command += ["--cache", "unused", "--host", "127.0.0.1", "--fd", str(listener.fileno())]
        environment = os.environ | {"SLIPWAY_PREDICTOR": json.dumps({"name": "m-v1", "revision": "r1"})}
        with subprocess.Popen(command, cwd=root, env=environment, pass_fds=[listener.fileno()]) as process:
            try:
                assert requests.get(url, timeout=120).json()["ready"]
                assert predict(HttpEndpoint(f"{url}:predict", "r1"), HELLO)["model_output"] == " "
            finally:
                process.kill()
