"""Tests `python -m quantize` as its callers see it."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from quantize.build import build
from quantize.command import main
from quantize.progress import status_text
from storage.manifest import MANIFEST, WORK_PREFIX, read_manifest
from storage.store import open_store
from tests.support.hub import TOKEN, running_hub
from tests.support.minio import wait_until

pytestmark = pytest.mark.heavy


@contextmanager
def running(*arguments, python=(), **variables):
    command = [sys.executable, *python, "-m", "quantize", *arguments, "--progress", "json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"HF_TOKEN": TOKEN} | variables, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_it_builds_without_torch_and_reports_in_json(hub, llama, bucket, minio):
    commit = hub.publish("acme/m", llama, private=True)
    with running("acme/m", f"s3://{bucket}/m", python=("-X", "importtime"), **minio.environment()) as process:
        output, imports = process.communicate()
    last = json.loads(output.splitlines()[-1])
    assert process.returncode == 0 and last["done"] == last["total"] > 0 and last["text"].startswith("built: ")
    assert read_manifest(open_store(f"s3://{bucket}/m", minio)).commit == commit
    assert all(line.startswith("import time:") for line in imports.splitlines())
    assert not {"torch", "transformers"} & {line.split()[-1] for line in imports.splitlines()}


def test_loopback_servers_are_reached_without_the_proxy(hub, llama, bucket, minio):
    hub.publish("acme/m", llama)
    with running_hub() as proxy:
        variables = dict.fromkeys(["http_proxy", "HTTP_PROXY"], proxy.url) | {"no_proxy": "", "NO_PROXY": ""}
        with running("acme/m", f"s3://{bucket}/m", **minio.environment(), **variables) as process:
            assert process.communicate()[1] == ""
    assert process.returncode == 0 and not proxy.requests


@pytest.mark.parametrize("place", ["folder", "s3"])
def test_a_killed_build_leaves_no_manifest_and_the_next_keeps_its_shards(place, hub, sizeable, bucket, minio, tmp_path):
    hub.publish("acme/m", sizeable, copy=False)
    store = open_store(f"s3://{bucket}/m/" if place == "s3" else str(tmp_path / "out"), minio)
    hub.fail("stall", "model-00001", after=25 * 2**20)
    with running("acme/m", store.uri, **minio.environment()):
        wait_until(lambda: len(list(store.entries(WORK_PREFIX))) == 3, what="two receipts")
        wait_until(lambda: store.uploads() if place == "s3" else list(store.root.glob("*.unfinished")), what="a third")
    kept = {entry for entry in store.entries() if entry.key.endswith(".safetensors")}
    assert store.get(MANIFEST) is None and len(kept) == 2
    hub.heal()
    hub.requests.clear()
    result = build("acme/m", store.uri, access=minio)
    assert result.how == "resumed" and kept <= set(store.entries()) and hub.weight_bytes < 35 * 2**20
    whole = build(str(sizeable), str(tmp_path / "whole")).manifest
    assert (result.manifest.files, result.manifest.worst_error) == (whole.files, whole.worst_error)
    left = [entry.key for entry in store.entries()] + store.uploads() if place == "s3" else os.listdir(store.root)  # noqa: PTH208
    assert sorted(left) == sorted([MANIFEST, *whole.files])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_it_even_while_the_hub_hangs(number, hub, sizeable, tmp_path):
    hub.publish("acme/m", sizeable, copy=False)
    hub.fail("stall", after=2**20)
    with running("acme/m", tmp_path) as process:
        report = json.loads(process.stdout.readline())
        process.send_signal(number)
        _, errors = process.communicate(timeout=45)
    assert report.keys() == {"done", "total", "text"} and report["done"] < report["total"]
    assert process.returncode == 1 and errors.startswith("The build was stopped.") and "Traceback" not in errors
    assert not (tmp_path / MANIFEST).exists()


def test_a_signal_ends_it_before_the_headers_have_come(hub, llama, tmp_path):
    hub.publish("acme/m", llama)
    fault = hub.fail("stall", ".safetensors")
    with running("acme/m", tmp_path / "out") as process:
        wait_until(lambda: not fault.times, what="the request for a header")
        process.terminate()
        assert process.communicate(timeout=45)[1].startswith("The build was stopped.")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["no repo", "out"], 2, "SOURCE is 'no repo', but must be a Hugging Face repo id"),
        (["./absent", "out"], 2, "absent: No such file or directory"),
        (["acme/absent", "out"], 2, "acme/absent is not on the Hub"),
        (["llama", "gs://bucket/x"], 2, "DEST is 'gs://bucket/x'"),
        (["llama", "s3://"], 2, "DEST is 's3://'"),
        (["llama", ""], 2, "DEST is ''"),
        (["llama", "out", "--revision", "0" * 40], 2, "does not hold revision 000"),
        (["llama", "out", "--role", "reward"], 2, "no sequence classifier"),
        (["llama", "llama/config.json"], 1, "config.json: Not a directory"),
    ],
)
def test_an_error_is_one_plain_line(arguments, status, message, hub, llama, monkeypatch, capsys):
    monkeypatch.chdir(llama.parent)
    assert main(arguments) == status
    output, errors = capsys.readouterr()
    assert output == "" and message in errors and errors.count("\n") == 1


def test_a_url_brings_its_revision(hub, llama, tmp_path, capsys):
    commit = hub.publish("acme/m", llama, revision="v2")
    for outcome in ("built: ", "already finished: "):
        assert main(["https://huggingface.co/acme/m/tree/v2", str(tmp_path / "out"), "--profile", "fp8"]) == 0
        assert capsys.readouterr().out.splitlines()[-1].startswith(outcome)
    assert read_manifest(open_store(str(tmp_path / "out"))).commit == commit


@pytest.mark.parametrize(
    ("done", "total", "rate", "text"),
    [
        (412e6, 3.4e9, 180e6, "412 MB of 3.4 GB, 180 MB/s, 17 s left"),
        (999.7e6, 44.5e9, 60e6, "1.0 GB of 44.5 GB, 60 MB/s, 12 min left"),
        (0, 1500, 0, "0 bytes of 1.5 kB, waiting for data"),
    ],
)
def test_progress_has_bytes_rate_and_time_left(done, total, rate, text):
    assert status_text(done, total, rate) == text
