"""A stand-in for AWS KMS, which the real Pulumi calls. Its cipher is the identity."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        data = asked.get("Plaintext") or asked["CiphertextBlob"]
        body = json.dumps({"Plaintext": data, "CiphertextBlob": data}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def running_kms():
    """Yields a secrets provider's URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"awskms://alias/test?region=us-east-1&endpoint=http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
