"""A real MinIO on loopback, for tests and benchmarks that bring their own S3."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager

import requests

from storage.store import S3Access
from targets.tools import find_tool


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=120, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def answers(url):
    try:
        return requests.get(url, timeout=5).ok
    except requests.RequestException:
        return False


@contextmanager
def running_minio(folder):
    address = f"127.0.0.1:{free_port()}"
    access = S3Access(f"http://{address}", "us-east-1", "test-access-key", "test-secret-key-7f3a9c")
    settings = {
        "MINIO_ROOT_USER": access.access_key,
        "MINIO_ROOT_PASSWORD": access.secret_key,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    command = [find_tool("minio"), "server", folder / "data", "--address", address, "--certs-dir", folder / "certs"]
    with subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: answers(f"{access.endpoint}/minio/health/cluster"), what="MinIO")
            yield access
        finally:
            server.kill()
