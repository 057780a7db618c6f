"""`python -m serving` from start to exit."""

import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import requests

from serving.artifacts.cache import _locked
from storage.store import open_store
from tests.serving.predictors import ROOT, needs_kernels, run_predictor
from tests.support.minio import wait_until

pytestmark = pytest.mark.heavy

LONG = {"best_of": 32, "max_output_tokens": 512, "stopping_words": []}


def upload(folder, uri, access):
    for path in folder.iterdir():
        open_store(uri, access).put(path.name, path.read_bytes())
    return uri


def test_it_serves_a_model_and_a_reward_model_from_s3_and_is_alive_while_it_loads(artifact, minio, bucket, tmp_path):
    model = upload(artifact(), f"s3://{bucket}/acme/one/", minio)
    reward = upload(artifact("bert", role="reward", labels=2), f"s3://{bucket}/acme_reward/two/", minio)
    arguments = ["--model", model, "--reward", reward, "--cache", tmp_path]
    with run_predictor(*arguments, environment=minio.environment()) as server:
        with _locked(tmp_path / "one"):  # as another predictor that is downloading it
            assert [server.get(path).status_code for path in ("/healthz", "/v1/models/model")] == [200, 503]
        (prediction,) = server.wait_until_ready().predict({"memory": "kind"}, candidates=True).json()["predictions"]
    assert prediction["reward_input"].endswith("Bot:" + prediction["model_output"])
    assert all(0 < candidate["score"] < 1 for candidate in prediction["candidates"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["one", "two"]


@needs_kernels
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_fast_path_starts_without_torch(artifact):
    with run_predictor("--model", artifact()) as server:
        assert "native kernels" in server.wait_until_ready().log
        assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()


@pytest.mark.parametrize(("drain_seconds", "instances", "status"), [(300, 1, 200), (0, 16, 503)])
def test_sigterm_drains_for_the_time_allowed_and_exits_with_0(artifact, drain_seconds, instances, status):
    config = {"generation_params": LONG, "serving": {"drain_seconds": drain_seconds}}
    with run_predictor("--model", artifact(), **config) as server, ThreadPoolExecutor() as pool:
        reply = pool.submit(server.wait_until_ready().predict, *["hello"] * instances, ignore_eos=True)
        wait_until(lambda: server.metric("slipway_requests_in_flight") or reply.done())
        server.process.terminate()
        assert reply.result().status_code == status
        assert server.process.wait(120) == 0
        assert "Traceback" not in server.log


@pytest.mark.parametrize("kept", [False, True], ids=["new connections", "kept connections"])
def test_under_overload_every_request_is_answered_or_turned_away_through_a_sigterm(artifact, kept):
    answers = []

    def client(url):
        body = {"instances": ["hello"], "parameters": {"ignore_eos": True}}
        with requests.Session() as session:
            while True:
                try:
                    reply = (session if kept else requests).post(url, json=body, timeout=300)
                except requests.ConnectionError as error:
                    return error
                answers.append(reply.status_code)
                if reply.headers.get("Connection") == "close":
                    return None
                time.sleep(0.05)

    config = {"generation_params": LONG | {"best_of": 8}, "serving": {"drain_seconds": 5, "max_queue": 8}}
    with run_predictor("--model", artifact(), **config) as server, ThreadPoolExecutor(24) as pool:
        url = f"{server.wait_until_ready().url}/v1/models/model:predict"
        clients = [pool.submit(client, url) for _ in range(24)]
        wait_until(lambda: {200, 429} <= set(answers))
        server.process.terminate()
        errors = [error for each in clients if (error := each.result())]
        assert server.process.wait(120) == 0
    assert set(answers) == {200, 429}
    assert all("refused" in str(error) for error in errors), errors


def test_sigterm_while_loading_exits_with_0(artifact, minio, bucket, tmp_path):
    arguments = ["--model", upload(artifact(), f"s3://{bucket}/one/", minio), "--cache", tmp_path]
    with _locked(tmp_path / "one"), run_predictor(*arguments, environment=minio.environment()) as server:
        assert server.get("/healthz").ok
        server.process.terminate()
        assert server.process.wait(120) == 0


def test_a_damaged_artifact_exits_with_2_and_a_plain_message(artifact, tmp_path):
    folder = shutil.copytree(artifact(), tmp_path / "copy")
    (folder / "tokenizer.json").unlink()
    with run_predictor("--model", folder) as server:
        assert server.failure() == (2, f"The artifact {folder} is damaged: tokenizer.json is missing. Build it again.")
        assert "Traceback" not in server.log


def test_a_wrong_setting_exits_with_2():
    with run_predictor("--model", "any", serving={"max_queue": -1}) as server:
        message = "$SLIPWAY_PREDICTOR: serving.max_queue: Input should be greater than or equal to 0"
        assert server.failure() == (2, message)


def test_a_port_in_use_exits_with_1():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = [sys.executable, "-m", "serving", "--model", "any", "--port", str(port)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 1
    assert done.stderr.startswith(f"Cannot listen on 127.0.0.1:{port}: Address already in use")


def test_it_writes_nothing_beside_a_folder_that_it_serves(artifact, tmp_path):
    def state():
        return {path: path.stat().st_mtime_ns for path in [artifact(), *artifact().iterdir()]}

    before = state()
    with run_predictor("--model", artifact(), "--cache", tmp_path / "cache") as server:
        assert server.wait_until_ready().predict("hello").ok
        assert not psutil.Process(server.process.pid).children()
    assert state() == before
    assert not list(tmp_path.iterdir())
