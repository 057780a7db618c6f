"""The local target's MinIO server. It starts on demand, serves all of a home's stacks, and stops with the last."""

import shutil
import time

from filelock import FileLock

from stack_state.home import Home
from storage.folder_store import FolderStore
from storage.store import S3Access
from submission.disk import require_free_space
from submission.errors import SlipwayError
from targets import processes
from targets.http_client import local_status
from targets.local import supervised
from targets.tools import find_tool

_START_TIMEOUT_SECONDS = 120
_START_TRIES = 3


class S3Server:
    def __init__(self, home: Home) -> None:
        self.home = home
        self.tag = home.s3 / "minio"
        self.files = FolderStore(home.s3)

    def is_running(self) -> bool:
        return bool(processes.tagged(self.tag))

    def access(self) -> S3Access:
        """Returns the server's address and keys without starting it. The port may change if it is taken by then."""
        with self._lock():
            return self._access(self._port() or self._reserve_port())

    def ensure(self) -> S3Access:
        with self._lock():
            port = self._port()
            if port and self._wait_until_healthy(port):
                return self._access(port)
            for _ in range(_START_TRIES):  # another program may take the port between our check and MinIO's bind
                processes.stop(self.tag, grace=0)
                port = self._reserve_port()
                self._start(port)
                if self._wait_until_healthy(port):
                    return self._access(port)
            processes.stop(self.tag, grace=0)
            require_free_space(self.home.s3)
            raise SlipwayError(
                f"The local S3 server does not start. Its log ends:\n{processes.log_tail(self.tag, 1000)}"
            )

    def stop_if_unused(self) -> None:
        with self._lock():
            if not any(path.is_dir() for path in self.home.stacks.glob("*")):
                processes.stop(self.tag)
                FolderStore(self.home.s3 / "data" / ".minio.sys" / "tmp").clear()

    def empty_trash(self) -> None:
        """Frees the space of deleted objects and aborted uploads now, which MinIO would do minutes later."""
        for path in self.home.s3.glob("data/.minio.sys/tmp/.trash/*"):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)

    def _start(self, port: int) -> None:
        access = self._access(port)
        folders = [str(self.home.make(self.home.s3 / "data")), "--certs-dir", str(self.home.s3 / "certs")]
        settings = {
            "MINIO_ROOT_USER": str(access.access_key),
            "MINIO_ROOT_PASSWORD": str(access.secret_key),
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
        }
        address = f"{processes.LOOPBACK}:{port}"
        supervised.start(self.tag, [find_tool("minio"), "server", "--quiet", "--address", address, *folders], settings)

    def _wait_until_healthy(self, port: int) -> bool:
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while self.is_running() and time.monotonic() < deadline:
            if local_status(port, "/minio/health/cluster") == 200:
                supervised.enable_restarts(self.tag)
                return True
            time.sleep(0.05)
        return False

    def _port(self) -> int | None:
        return int(self.files.get("port") or 0) or None

    def _reserve_port(self) -> int:
        with processes.listen(self._port()) as listener:
            port: int = listener.getsockname()[1]
        if port != self._port():  # writing only a new port lets the server restart on a full disk
            self.files.put("port", str(port).encode())
        return port

    def _access(self, port: int) -> S3Access:
        keys = [self.home.secret(name).read_text() for name in ("s3-access-key", "s3-secret-key")]
        return S3Access(f"http://{processes.LOOPBACK}:{port}", "us-east-1", *keys)

    def _lock(self) -> FileLock:
        return FileLock(self.home.lock("s3-server"))
