"""Predictors for tests: loaded in this process, or started as users start them."""

import asyncio
import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import requests

from serving.artifacts.downloads import Download
from serving.engines.hardware import has_cpu_kernels
from serving.startup import load_predictor
from storage.folder_store import FolderStore
from submission.settings.serving import CONFIG_VARIABLE, PredictorConfig
from tests.support.minio import wait_until

ROOT = Path(__file__).parents[2]
REAL_VLLM = str(ROOT / ".venv-vllm/bin/python")

needs_kernels = pytest.mark.skipif(not has_cpu_kernels(), reason="the native kernels need a C compiler and AVX2")


@contextmanager
def loaded_predictor(run, model, reward=None, **config):
    async def load():
        downloads = (folder and Download(asyncio.ensure_future(asyncio.sleep(0, folder))) for folder in (model, reward))
        return await load_predictor(PredictorConfig(**config), *downloads, cleanup)

    cleanup = AsyncExitStack()
    try:
        yield run(load())
    finally:
        run(cleanup.aclose())


def stand_in_python(folder, *options):
    """Writes a script that replaces vLLM's Python with one whose `vllm` is the stand-in, and returns its path."""
    files = FolderStore(folder / "stand-in-vllm")
    main = "import sys\nfrom tests.serving import vllm_stand_in\n"
    main += f"def main(): vllm_stand_in.main([*sys.argv[1:], *{options}])"
    files.put("vllm/entrypoints/cli/main.py", main.encode())
    search_path = shlex.quote(f"{files.root}:{ROOT}")
    files.put("python", f'#!/bin/sh\nPYTHONPATH={search_path} exec {shlex.quote(sys.executable)} "$@"\n'.encode())
    (files.root / "python").chmod(0o755)
    return str(files.root / "python")


@dataclass
class RunningPredictor:
    process: subprocess.Popen
    url: str
    log_file: Path

    @property
    def log(self):
        return self.log_file.read_text()

    def get(self, path):
        return requests.get(self.url + path, timeout=120)

    def predict(self, *instances, name="model", headers=None, **parameters):
        body = {"instances": instances, "parameters": parameters}
        return requests.post(f"{self.url}/v1/models/{name}:predict", json=body, headers=headers, timeout=300)

    def metric(self, name):
        lines = (line.rpartition(" ") for line in self.get("/metrics").text.splitlines())
        return next((float(value) for key, _, value in lines if key == name), 0.0)

    def wait_until_ready(self, name="model"):
        def ready():
            assert self.process.poll() is None, self.log
            return self.get(f"/v1/models/{name}").ok

        wait_until(ready, 600, "the predictor")
        return self

    def failure(self):
        """Waits for the process, and returns its exit status and last log line."""
        return self.process.wait(300), self.log.splitlines()[-1]


@contextmanager
def behind_proxy(url, folder):
    """Starts the local target's proxy in front of `url`, and yields its address."""
    (folder / "upstream").write_text(url)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "targets.local.proxy", str(listener.fileno()), folder / "upstream"]
        with subprocess.Popen(command, pass_fds=[listener.fileno()], cwd=ROOT) as process:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                process.kill()


@contextmanager
def run_predictor(*arguments, environment=None, python=sys.executable, **config):
    with tempfile.NamedTemporaryFile() as log:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            process = subprocess.Popen(
                [python, "-P", "-m", "serving", *map(str, arguments), "--fd", str(listener.fileno())],
                env={**os.environ, CONFIG_VARIABLE: json.dumps(config), **(environment or {})},
                pass_fds=[listener.fileno()],
                stderr=log,
                cwd=ROOT,
            )
        try:
            yield RunningPredictor(process, url, Path(log.name))
        finally:
            process.kill()
            process.wait()
