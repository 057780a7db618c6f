"""A stand-in for the Hugging Face Hub on loopback: folders as repos with commits, with faults and a request log.

    with running_hub() as hub:
        commit = hub.publish("acme/tiny", folder)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)

As on the real Hub, weights are redirected to a second host, and errors carry X-Error-Code.
"""

import hashlib
import json
import re
import shutil
import socket
import struct
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_stand_in_token_5d1c"
# A fine-grained token without the permission for gated repos, and the real Hub's answer to it.
NARROW_TOKEN = "hf_stand_in_fine_grained"
NO_GATED_SCOPE = (
    "Please enable access to public gated repositories in your fine-grained token settings to view this repository."
)

_API = re.compile(
    r"/api/models/(?P<repo>[^/]+/[^/]+)(?:/(?P<route>revision|tree)/(?P<revision>[^/]+)(?:/(?P<folder>.+))?)?/?"
)
_FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/(?P<route>resolve)/(?P<revision>[^/]+)/(?P<name>.+)")
_PIECE = 2**18


@dataclass
class Request:
    # "hub", or "cdn" after a redirect.
    host: str
    path: str
    range: str | None
    authorization: str | None
    time: float = field(default_factory=time.monotonic)
    sent: int = 0


@dataclass
class Fault:
    """`kind` is an HTTP status, or:

    - `reset`, `short`: the connection is reset, or closed, after `after` bytes of the body;
    - `stall`: the body stops after `after` bytes, until `Hub.heal`;
    - `expired`: the second host refuses the address that the Hub gave.

    It affects `times` requests whose path holds `path`. The first three wait for a body longer than `after`.
    """

    kind: int | str
    path: str = ""
    times: float = 1
    after: int = 0
    headers: dict = field(default_factory=dict)


@dataclass
class _Repo:
    private: bool = False
    gated: bool = False
    revisions: dict = field(default_factory=dict)
    commits: dict = field(default_factory=dict)
    # More keys of its description, such as `tags` and `cardData`.
    about: dict = field(default_factory=dict)


class Hub:
    def __init__(self, folder):
        self.url = self.cdn_url = ""
        self.requests: list[Request] = []
        self.faults: list[Fault] = []
        # While True, every connection is dropped.
        self.down = False
        self.ignore_ranges = False
        # Bytes a second, over all connections together.
        self.rate: float | None = None
        self.page_size = 1000
        # The host that a listing names for its next page, if not the Hub itself.
        self.pages_url = ""
        self.repos: dict[str, _Repo] = {}
        self._folder = folder
        self._lock = threading.Lock()
        self._free_at = 0.0
        self._healed = threading.Event()

    def publish(self, repo, folder, *, revision="main", private=False, gated=False, copy=True, **about) -> str:
        """Commits the folder as it is now, and returns the commit. Without `copy` it is served in place."""
        entry = self.repos.setdefault(repo, _Repo())
        commit = hashlib.sha1(f"{repo} {len(entry.commits)}".encode()).hexdigest()
        entry.commits[commit] = Path(shutil.copytree(folder, self._folder / commit) if copy else folder)
        entry.revisions[revision], entry.private, entry.gated = commit, private, gated
        entry.about = about
        return commit

    def fail(self, kind, path="", **options) -> Fault:
        self._healed.clear()
        self.faults.append(fault := Fault(kind, path, **options))
        return fault

    def heal(self):
        self.faults.clear()
        self.down = self.ignore_ranges = False
        self._healed.set()

    @property
    def weight_bytes(self) -> int:
        """Returns the bytes of weight files sent so far, including their safetensors headers."""
        return sum(request.sent for request in self.requests if request.host == "cdn")

    def _take_fault(self, path, applies):
        with self._lock:
            for fault in self.faults:
                if fault.times > 0 and fault.path in path and applies(fault):
                    fault.times -= 1
                    return fault
        return None

    def _throttle(self, size):
        if self.rate:
            with self._lock:
                # Like a link with a short queue: time left idle cannot be made up for later.
                self._free_at = due = max(self._free_at, time.monotonic() - 0.02) + size / self.rate
            time.sleep(max(0, due - time.monotonic()))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.hub, self.route = self.server.hub, urlsplit(self.path).path
        self.record = Request(self.server.name, self.route, self.headers["Range"], self.headers["Authorization"])
        self.hub.requests.append(self.record)
        if self.hub.down:
            return reset_connection(self)
        if fault := self.hub._take_fault(self.route, lambda fault: isinstance(fault.kind, int)):
            return self._send_json(fault.kind, {"error": "a switched-on fault"}, fault.headers)
        if self.server.name == "cdn" and self.hub._take_fault(self.route, lambda fault: fault.kind == "expired"):
            return self._send_json(403, {"error": "Request has expired"})
        return self._route(_API.fullmatch(self.route) or _FILE.fullmatch(self.route))

    do_HEAD = do_GET

    def _route(self, match):
        repo = self.hub.repos.get(match["repo"]) if match else None
        trusted = self.record.authorization == f"Bearer {TOKEN}" or self.server.name == "cdn"
        if repo is None or (repo.private and not trusted):
            return self._send_error(404 if trusted else 401, "RepoNotFound")
        revision = unquote(match["revision"] or "main")
        commit = repo.revisions.get(revision) or next((c for c in repo.commits if c.startswith(revision)), None)
        if commit is None:
            return self._send_error(404, "RevisionNotFound")
        if match["route"] == "tree":
            return self._send_tree(repo.commits[commit], unquote(match["folder"] or ""))
        if match["route"] != "resolve":
            info = {"id": match["repo"], "sha": commit, "private": repo.private, "gated": repo.gated and "manual"}
            return self._send_json(
                200, info | repo.about | {"siblings": [{"rfilename": p.name} for p in repo.commits[commit].iterdir()]}
            )
        return self._resolve(repo, commit, unquote(match["name"]), trusted)

    def _resolve(self, repo, commit, name, trusted):
        if repo.gated and self.record.authorization == f"Bearer {NARROW_TOKEN}":
            return self._send_json(403, {"error": NO_GATED_SCOPE}, {"X-Error-Message": NO_GATED_SCOPE})
        if repo.gated and not trusted:
            return self._send_error(403 if self.record.authorization else 401, "GatedRepo")
        path = repo.commits[commit] / name
        if ".." in name.split("/") or name.startswith("/") or not path.is_file():
            return self._send_error(404, "EntryNotFound")
        about = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(bytes(path)).hexdigest()}"'}
        if self.server.name == "hub" and path.suffix in (".safetensors", ".bin"):
            location = f"{self.hub.cdn_url}{self.route}?signature=secret"
            return self._send_json(302, {}, about | {"Location": location, "X-Linked-Size": path.stat().st_size})
        return self._send_file(path, about)

    def _send_tree(self, root, subfolder):
        folder, query = root / subfolder, parse_qs(urlsplit(self.path).query)
        if not folder.is_dir():
            return self._send_error(404, "EntryNotFound")
        recursive = query.get("recursive", [""])[0].lower() == "true"
        entries = [
            {
                "type": "file" if path.is_file() else "directory",
                "path": str(path.relative_to(root)),
                "size": path.stat().st_size,
                "oid": "",
            }
            for path in sorted(folder.rglob("*") if recursive else folder.iterdir())
        ]
        start = int(query.get("cursor", [0])[0])
        end = start + self.hub.page_size
        next_page = f"{self.hub.pages_url or self.hub.url}{self.route}?recursive={recursive}&cursor={end}"
        more = {"Link": f'<{next_page}>; rel="next"'} if end < len(entries) else {}
        return self._send_json(200, entries[start:end], more)

    def _send_file(self, path, headers):
        size = path.stat().st_size
        start, end, status = 0, size, 200
        if (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.record.range or "")) and not self.hub.ignore_ranges:
            start, end, status = int(asked[1]), min(size, int(asked[2] or size) + 1), 206
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        self._send_headers(status, end - start, headers)
        if self.command == "HEAD":
            return
        fault = self.hub._take_fault(
            self.route, lambda f: f.kind in ("reset", "short", "stall") and f.after < end - start
        )
        with path.open("rb") as file:
            self._send(file, start, start + fault.after if fault else end)
        if fault and fault.kind == "stall":
            self.hub._healed.wait()
        if fault and fault.kind == "reset":
            reset_connection(self)
        self.close_connection |= fault is not None

    def _send(self, file, start, end):
        for offset in range(start, end, _PIECE):
            size = min(_PIECE, end - offset)
            self.hub._throttle(size)
            self.record.sent += size
            self.connection.sendfile(file, offset, size)

    def _send_error(self, status, code):
        self._send_json(status, {"error": code}, {"X-Error-Code": code})

    def _send_json(self, status, document, headers=None):
        body = json.dumps(document).encode()
        self._send_headers(status, len(body), {"Content-Type": "application/json"} | (headers or {}))
        if self.command != "HEAD":
            self.wfile.write(body)

    def _send_headers(self, status, length, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": length}).items():
            self.send_header(name, str(value))
        self.end_headers()


def reset_connection(handler):
    """Ends a handler's connection with a TCP reset."""
    handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    handler.close_connection = True
    handler.rfile.close()
    handler.connection.close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """A client that hangs up is no error; anything else is printed."""
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)


@contextmanager
def serving(handler, **attributes):
    """Runs a handler on a free loopback port, and yields its URL."""
    with _Server(("127.0.0.1", 0), handler) as server:
        vars(server).update(attributes)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def running_hub():
    with tempfile.TemporaryDirectory(prefix="slipway-hub-") as folder:
        hub = Hub(Path(folder))
        with serving(_Handler, hub=hub, name="hub") as hub.url, serving(_Handler, hub=hub, name="cdn") as hub.cdn_url:
            try:
                yield hub
            finally:
                hub.heal()
