import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from targets import http_client, processes


def test_a_loopback_request_uses_no_proxy_or_netrc_and_follows_no_redirect(tmp_path, monkeypatch):
    seen = []

    class Redirect(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.path, self.headers["Authorization"]))
            self.send_response(302)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    (tmp_path / "netrc").write_text("default login user password secret\n")
    with HTTPServer((processes.LOOPBACK, 0), Redirect) as server:
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        # As a proxy, the server would see the whole URL in place of the path.
        monkeypatch.setenv("http_proxy", f"http://{processes.LOOPBACK}:{server.server_port}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            assert http_client.local_status(server.server_port, "/healthz", timeout=30) == 302
        finally:
            server.shutdown()
    assert seen == [("/healthz", None)]


def test_a_server_that_does_not_answer_has_no_status():
    with processes.listen() as listener:
        assert http_client.local_status(listener.getsockname()[1], "/", timeout=0.1) is None
