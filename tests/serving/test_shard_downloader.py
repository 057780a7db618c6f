"""A predictor that starts before its artifact is finished, beside the real build and a real S3 server."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from quantize.artifact.destination import Destination
from quantize.build import build
from serving.artifacts.cache import fetch_artifact_by_shard
from serving.artifacts.checkpoint import DownloadingCheckpoint
from serving.artifacts.shard_downloader import ShardDownloader
from serving.engines.embedded.factory import open_decoder
from storage.manifest import MANIFEST, read_manifest
from storage.store import open_store
from submission.errors import RefusedError
from submission.settings.serving import FOLLOW_BUILD_VARIABLE, EmbeddedSettings
from tests.serving.predictors import needs_kernels, run_predictor
from tests.support.checkpoints import tiny_checkpoint
from tests.support.minio import wait_until

pytestmark = pytest.mark.heavy


@pytest.fixture
def uri(bucket, minio, monkeypatch):
    monkeypatch.setattr("quantize.artifact.layout.MIN_SHARD_BYTES", 2**14)
    for name, value in minio.environment().items():
        monkeypatch.setenv(name, value)
    return f"s3://{bucket}/m/one/"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return str(tiny_checkpoint(tmp_path_factory.mktemp("source")))


@contextmanager
def unfinished(source, uri, monkeypatch):
    """A build that has written everything but its manifest, and goes on after the block."""
    reached, released, finish = threading.Event(), threading.Event(), Destination.finish
    monkeypatch.setattr(Destination, "finish", lambda *given: (reached.set(), released.wait(300), finish(*given)))
    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(build, source, uri)
        try:
            wait_until(lambda: reached.is_set() or building.done())
            yield
        finally:
            released.set()
            building.result()


def shards(folder):
    return sorted(path.name for path in folder.glob("*.safetensors"))


@pytest.mark.parametrize("kernels", [pytest.param(True, marks=needs_kernels), False], ids=["native", "torch"])
def test_it_is_ready_only_once_the_artifact_is_whole_and_answers_as_ever(source, uri, tmp_path, monkeypatch, kernels):
    arguments, serving = ("--model", uri, "--cache", tmp_path), {"embedded": {"kernels": kernels}}
    with run_predictor(*arguments, environment={FOLLOW_BUILD_VARIABLE: "1"}, serving=serving) as early:
        assert early.get("/healthz").ok
        with unfinished(source, uri, monkeypatch):
            built = [entry.key for entry in open_store(uri).entries() if entry.key.endswith(".safetensors")]
            wait_until(lambda: shards(tmp_path / "one") == built)
            assert len(built) > 4 and early.get("/v1/models/model").status_code == 503
        reply = early.wait_until_ready().predict("hello", seed=1).json()
    with run_predictor("--model", tmp_path / "one", serving=serving) as usual:
        assert usual.wait_until_ready().predict("hello", seed=1).json() == reply


@needs_kernels
@pytest.mark.parametrize(("is_large", "store_is_local"), [(True, True), (True, False), (False, True)])
def test_weights_load_before_the_manifest_and_only_large_near_ones_are_not_kept(
    source, uri, tmp_path, monkeypatch, is_large, store_is_local
):
    monkeypatch.setattr("storage.page_cache.is_too_large_to_cache", lambda _: is_large)
    downloader = ShardDownloader(tmp_path / "one", wait_for_build=True, store_is_local=store_is_local)
    with ThreadPoolExecutor(1) as pool:
        with unfinished(source, uri, monkeypatch):
            download = pool.submit(fetch_artifact_by_shard, uri, "model", tmp_path, downloader)
            decoder = open_decoder(
                EmbeddedSettings(), DownloadingCheckpoint(downloader, downloader.outline.result()), 16
            )
            assert not download.done() and not open_store(uri).get(MANIFEST)
        assert bool(shards(download.result())) != (is_large and store_is_local)
    assert decoder.prefill(decoder.new_cache(None, 0, 2), 0, [5, 6], "last").any()


def test_a_shard_that_is_damaged_in_the_store_is_never_loaded_and_is_named(source, uri, tmp_path):
    build(source, uri)
    store = open_store(uri)
    name = next(name for name in read_manifest(store).files if name.endswith(".safetensors"))
    store.put(name, store.get(name)[:-1] + b"\x01")
    downloader = ShardDownloader(tmp_path / "one")
    with pytest.raises(RefusedError, match=f"{name} does not match its checksum"):
        fetch_artifact_by_shard(uri, "model", tmp_path, downloader)
    assert downloader.verified and name not in downloader.verified
    with run_predictor("--model", uri, "--cache", tmp_path) as server:
        assert server.failure()[0] == 2 and "Traceback" not in server.log


def test_shards_of_a_build_that_another_has_replaced_are_not_served(source, uri, tmp_path, monkeypatch):
    downloader = ShardDownloader(tmp_path / "one", wait_for_build=True)
    with ThreadPoolExecutor(1) as pool, monkeypatch.context() as patch:
        patch.setattr(Destination, "finish", lambda *_: None)
        build(source, uri)
        download = pool.submit(fetch_artifact_by_shard, uri, "model", tmp_path, downloader)
        wait_until(lambda: downloader.verified)
        patch.undo()
        build(source, uri, "w4a16")
        with pytest.raises(RefusedError, match="changed while it was being loaded"):
            download.result()


def test_without_being_told_to_wait_it_refuses_an_unfinished_artifact(uri, tmp_path):
    with run_predictor("--model", uri, "--cache", tmp_path) as server:
        code, message = server.failure()
    assert code == 2 and "its build is unfinished" in message
