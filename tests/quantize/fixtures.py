"""Fixtures that the tests of the quantizer, of preflight and of the stores share."""

import shutil

import pytest
import torch

from checks.preflight import inspect_model, resolve_commit
from quantize.build import build
from storage import hub_transport
from submission.platform import Limits
from tests.support.checkpoints import generated_checkpoint, load_tensors, tiny_checkpoint
from tests.support.hub import running_hub
from tests.support.s3_proxy import running_s3_proxy


@pytest.fixture(scope="session")
def pristine(tmp_path_factory):
    """Returns a function that makes a tiny checkpoint once and shares it. A test must not change it."""
    cache = {}

    def make(architecture, **options):
        if (key := repr([architecture, options])) not in cache:
            cache[key] = tiny_checkpoint(tmp_path_factory.mktemp("tiny"), architecture, **options)
        return cache[key]

    return make


@pytest.fixture
def llama(pristine, tmp_path):
    """A tiny checkpoint that the test may change."""
    return shutil.copytree(pristine("llama"), tmp_path / "llama")


@pytest.fixture
def accepted(tmp_path_factory):
    """Returns a function that inspects and builds a source, and checks that preflight predicted the exact size."""

    def run(source, profile="w8a16"):
        dest, commit = tmp_path_factory.mktemp("artifact"), resolve_commit(str(source), "main", None)
        options = {"role": "model", "limits": Limits(), "token": None, "cache": tmp_path_factory.mktemp("cache")}
        facts = inspect_model(str(source), commit, profile=profile, **options)
        assert build(str(source), str(dest), profile, revision=commit).manifest.size == facts.artifact_bytes
        return facts, dest

    return run


@pytest.fixture
def same_as(accepted):
    """Returns a function that asserts that two sources build to the same tensors."""

    def check(source, reference):
        facts, artifact = accepted(source)
        ours, expected = load_tensors(artifact), load_tensors(accepted(reference)[1])
        assert ours.keys() == expected.keys()
        assert all(torch.equal(ours[name], expected[name]) for name in expected)
        return facts, artifact

    return check


@pytest.fixture(scope="session")
def sizeable(tmp_path_factory):
    """A checkpoint of 86 MB in three files, which builds to several shards of several upload parts each."""
    return generated_checkpoint(tmp_path_factory.mktemp("sizeable"))


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setattr(hub_transport, "FIRST_WAIT", 0.001)
    with running_hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        yield hub


@pytest.fixture
def proxy(minio, monkeypatch):
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0.001)
    with running_s3_proxy(minio) as proxy:
        yield proxy


@pytest.fixture(autouse=True)
def _own_digest_cache(monkeypatch, tmp_path):
    monkeypatch.setattr("storage.folder_source.digest_cache", lambda: tmp_path / "digests")
