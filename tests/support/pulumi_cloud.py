"""A stand-in for Pulumi Cloud: as much of its REST API as the real CLI needs to update, list and destroy stacks.

A token is its user's name, and every user may work in every organization. Secrets are not really encrypted.
"""

import gzip
import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlsplit

from tests.support.hub import serving

_EMPTY = {"version": 3, "deployment": {}}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_GET(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        url = urlsplit(self.path)
        document = self._route(url.path, dict(parse_qsl(url.query)), json.loads(body or "{}"))
        data = json.dumps({"code": 404, "message": "Not found"} if document is None else document).encode()
        self.send_response(404 if document is None else 200)
        self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    do_HEAD = do_POST = do_PATCH = do_DELETE = do_GET

    def _route(self, path, query, body):
        stacks = self.server.stacks
        if path == "/api/user":
            return {"githubLogin": self.headers["Authorization"].split()[-1], "organizations": []}
        if path == "/api/user/stacks":
            wanted = (query.get("organization"), query.get("project"))
            found = [
                key for key in stacks if all(want in (None, part) for want, part in zip(wanted, key, strict=False))
            ]
            return {"stacks": [_summary(key) for key in found]}
        if not (match := re.fullmatch(r"/api/stacks/([^/]+)/([^/]+)/?([^/]*)/?(.*)", path)):
            return None
        key, rest = match.groups()[:3], match[4]
        if not key[2]:
            if self.command == "POST":
                stacks[(*key[:2], body["stackName"])] = _EMPTY
            return {}
        return self._stack(key, rest, body) if key in stacks else None

    def _stack(self, key, rest, body):
        stacks = self.server.stacks
        if not rest:
            if self.command == "DELETE":
                del stacks[key]
            return _summary(key)
        if rest == "export":
            return stacks[key]
        if rest.endswith("/checkpoint"):
            stacks[key] = {"version": 3, "deployment": body["deployment"]}
        answers = {
            "encrypt": {"ciphertext": body.get("plaintext")},
            "decrypt": {"plaintext": body.get("ciphertext")},
            "batch-decrypt": {"plaintexts": {text: text for text in body.get("ciphertexts") or []}},
            "updates/latest": None,
        }
        return answers.get(rest, {"updateID": "update", "version": 1, "token": "lease"})


def _summary(key):
    return dict(zip(("orgName", "projectName", "stackName"), key, strict=True))


@contextmanager
def running_pulumi_cloud():
    """Yields its URL, and its stacks by organization, project and name."""
    stacks = {}
    with serving(_Handler, stacks=stacks) as url:
        yield url, stacks
