"""Reruns, repairs and copies from siblings, in folders and in a real MinIO."""

import pytest

from quantize.build import build
from storage.manifest import MANIFEST, WORK_PREFIX, find_damage, read_manifest
from storage.store import open_store
from submission.errors import RefusedError, SlipwayError
from submission.plan import build_digest
from tests.support.checkpoints import edited_tensors

pytestmark = pytest.mark.heavy

INDEX = "model.safetensors.index.json"


@pytest.fixture(autouse=True)
def _many_shards(monkeypatch):
    monkeypatch.setattr("quantize.artifact.layout.MIN_SHARD_BYTES", 70_000)


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    if request.param == "folder":
        return open_store(str(tmp_path / "out"))
    return open_store(f"s3://{request.getfixturevalue('bucket')}/m-v1/", request.getfixturevalue("minio"))


@pytest.fixture
def run(llama, store, minio):
    return lambda profile="w8a16": build(str(llama), store.uri, profile, access=minio)


def contents(store):
    return {entry.key: store.get(entry.key) for entry in store.entries()}


def shards(store):
    return [entry.key for entry in store.entries() if entry.key.endswith(".safetensors")]


def overwrite(store, name):
    store.put(name, store.get(name)[:-4] + b"oops")


CORRUPTIONS = {
    "missing shard": lambda store: store.delete(shards(store)[:1]),
    "shorter shard": lambda store: store.put(shards(store)[0], b"x"),
    "altered shard": lambda store: overwrite(store, shards(store)[1]),
    "altered config": lambda store: overwrite(store, "config.json"),
    "damaged manifest": lambda store: overwrite(store, MANIFEST),
    "missing manifest": lambda store: store.delete([MANIFEST]),
}


@pytest.mark.parametrize("profile", ["w8a16", "w4a16"])
def test_the_same_input_gives_the_same_bytes(profile, run, store, llama, tmp_path, monkeypatch):
    run(profile)
    monkeypatch.setattr("storage.folder_source.cores", lambda: 7)
    build(str(llama.rename(tmp_path / "moved")), str(tmp_path / "again"), profile)
    assert contents(store) == contents(open_store(str(tmp_path / "again"))) and len(shards(store)) > 2


def test_a_finished_artifact_is_left_alone(run, store):
    first, before = run(), list(store.entries())
    again = run()
    assert (first.how, again.how) == ("built", "already finished")
    assert again.manifest == first.manifest == read_manifest(store) and list(store.entries()) == before


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_rerun_repairs(corruption, run, store):
    run()
    before = contents(store)
    CORRUPTIONS[corruption](store)
    assert run().how == ("built" if "manifest" in corruption else "resumed")
    assert contents(store) == before


def test_another_profile_replaces_the_artifact_and_nothing_else(run, store):
    mine = {"notes.txt": b"1", "model-old.safetensors": b"2", "sub/config.json": b"3", "draft.unfinished.txt": b"4"}
    for name, data in mine.items():
        store.put(name, data)
    old, new = run("none").manifest, run("w4a16").manifest
    assert old.files.keys() - new.files.keys()
    assert contents(store).keys() == {MANIFEST, *new.files, *mine} and mine.items() <= contents(store).items()


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", INDEX])
def test_a_file_that_no_build_wrote_is_never_overwritten(name, run, store):
    store.put(name, b"{}")
    with pytest.raises(RefusedError, match=f"already holds {name}"):
        run()
    assert contents(store) == {name: b"{}"}


def test_the_source_is_no_destination(llama, tmp_path):
    (tmp_path / "link").symlink_to(llama)
    with pytest.raises(RefusedError, match="is the source itself"):
        build(str(llama), str(tmp_path / "link"))


def test_a_refused_source_leaves_the_old_artifact(run, store, llama):
    run()
    (llama / "tokenizer.json").unlink()
    with pytest.raises(RefusedError):
        run()
    assert find_damage(store) is None


def test_the_shards_of_another_commit_are_not_resumed(run, store, llama, monkeypatch):
    monkeypatch.setattr("storage.folder_source.cores", lambda: 1)
    with edited_tensors(llama) as tensors:
        tensors["model.norm.weight"][0] = float("nan")
    with pytest.raises(RefusedError, match="NaN"):
        run()
    assert shards(store) and list(store.entries(WORK_PREFIX)) and store.get(MANIFEST) is None
    with edited_tensors(llama) as tensors:
        tensors["model.norm.weight"][0] = 1
    assert run().how == "built" and not list(store.entries(WORK_PREFIX))


class TestSiblings:
    @pytest.fixture
    def stack(self, hub, llama, bucket, minio):
        digest = build_digest(hub.publish("acme/m", llama), "w8a16", "model")
        return lambda name: open_store(f"s3://{bucket}/{name}/{digest}/", minio)

    @pytest.fixture
    def submit(self, hub, stack, proxy):
        def run(name, profile="w8a16"):
            hub.requests.clear()
            proxy.requests.clear()
            commit = hub.repos["acme/m"].revisions["main"]
            return build(
                "acme/m", stack(name).uri, profile, revision=commit, access=proxy.access, copy_siblings=True
            ).how

        return run

    def test_a_resubmission_downloads_nothing_and_owns_its_copy(self, submit, stack, hub, proxy):
        assert [submit("m-v1"), submit("m-v2")] == ["built", "copied"]
        assert not hub.requests
        assert not sum(
            request.sent * (request.method == "GET") + request.received
            for request in proxy.requests
            if request.path.partition("?")[0].endswith(".safetensors")
        )
        original = contents(stack("m-v1"))
        stack("m-v1").clear()
        assert contents(stack("m-v2")) == original
        assert [submit("m-v2"), submit("m-v3")] == ["already finished", "copied"] and not hub.requests

    def test_a_large_shard_is_copied_in_parts(self, sizeable, bucket, proxy, minio, monkeypatch):
        monkeypatch.setattr("quantize.artifact.layout.MIN_SHARD_BYTES", 2**24)
        monkeypatch.setattr("storage.s3._COPY_PART", 5 * 2**20)
        first, second = (open_store(f"s3://{bucket}/{name}/x/", minio) for name in "ab")
        build(str(sizeable), first.uri, access=minio)
        assert build(str(sizeable), second.uri, access=proxy.access, copy_siblings=True).how == "copied"
        assert any("partNumber=3" in request.path for request in proxy.requests)
        assert contents(first) == contents(second)

    @pytest.mark.parametrize("corruption", CORRUPTIONS)
    def test_a_damaged_sibling_is_skipped(self, corruption, submit, stack):
        submit("m-v1")
        original = contents(stack("m-v1"))
        CORRUPTIONS[corruption](stack("m-v1"))
        assert [submit("m-v2"), submit("m-v3"), submit("m-v1")] == ["built", "copied", "copied"]
        assert contents(stack("m-v1")) == contents(stack("m-v2")) == contents(stack("m-v3")) == original

    @pytest.mark.parametrize("change", ["vanishes", "is altered"])
    def test_a_sibling_that_changes_during_the_copy(self, change, submit, stack, proxy):
        submit("m-v1")
        original, sibling = contents(stack("m-v1")), stack("m-v1")
        name = shards(sibling)[1]
        corruption = (
            (lambda: sibling.delete(list(original))) if change == "vanishes" else lambda: overwrite(sibling, name)
        )
        proxy.fail(corruption, method="PUT", path=stack("m-v2").prefix + name)
        assert submit("m-v2") in ("built", "resumed")
        assert contents(stack("m-v2")) == original

    def test_the_history_and_other_profiles_are_no_siblings(self, submit):
        assert [submit("_history"), submit("m-v1", "fp8"), submit("m-v2")] == ["built"] * 3

    def test_a_stacks_own_prefix_is_repaired_whatever_is_left_in_it(self, submit, stack):
        submit("m-v1")
        stack("m-v1").delete([MANIFEST, INDEX])
        assert submit("m-v1") == "built" and find_damage(stack("m-v1")) is None


def test_a_bucket_that_is_not_there(llama, minio):
    with pytest.raises(SlipwayError, match="s3://no-such-bucket/m/: NoSuchBucket"):
        build(str(llama), "s3://no-such-bucket/m", access=minio)
