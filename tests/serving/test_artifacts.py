import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from serving.artifacts.cache import fetch_artifact
from storage.manifest import MANIFEST, FileRecord
from storage.s3 import S3Store
from storage.store import open_store
from submission.errors import RefusedError, SlipwayError


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != MANIFEST}


def weights(folder):
    return next(folder.glob("*.safetensors"))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def rewrite_manifest(**changes):
    return lambda path: (path.parent / MANIFEST).write_text(
        json.dumps(json.loads((path.parent / MANIFEST).read_text()) | changes)
    )


@pytest.fixture
def store(artifact, minio, bucket, monkeypatch):
    for name, value in minio.environment().items():
        monkeypatch.setenv(name, value)
    store = open_store(f"s3://{bucket}/stack/digest/")
    for path in artifact().iterdir():
        store.put(path.name, path.read_bytes())
    yield store


@pytest.fixture
def downloads(monkeypatch):
    keys, download = [], S3Store.download
    monkeypatch.setattr(S3Store, "download", lambda self, key, path: (keys.append(key), download(self, key, path)))
    return keys


def test_a_folder_is_used_in_place(artifact, tmp_path):
    assert fetch_artifact(str(artifact()), "model", tmp_path / "cache") == artifact()
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (flip_a_bit, r"is damaged: model\S* does not match its checksum"),
        (lambda path: path.write_bytes(b"short"), "is 5 bytes long"),
        (lambda path: path.unlink(), r"model\S* is missing"),
        (lambda path: (path.parent / MANIFEST).unlink(), "its build is unfinished"),
        (lambda path: (path.parent / MANIFEST).write_text("{"), "is unreadable"),
        (rewrite_manifest(format=99), "has format 99"),
        (rewrite_manifest(role="reward"), "was built with --role reward, but was given as --model"),
    ],
)
def test_a_damaged_folder_is_refused(artifact, tmp_path, harm, message):
    folder = shutil.copytree(artifact(), tmp_path / "copy")
    harm(weights(folder))
    with pytest.raises(RefusedError, match=message):
        fetch_artifact(str(folder), "model", tmp_path)


def test_predictors_that_share_a_cache_download_each_file_once(artifact, store, downloads, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        folders = set(pool.map(lambda _: fetch_artifact(store.uri, "model", tmp_path), range(6)))
    assert folders == set(tmp_path.iterdir()) == {tmp_path / "digest"}
    assert contents(tmp_path / "digest") == contents(artifact())
    assert sorted(downloads) == sorted(contents(artifact()))
    assert fetch_artifact(str(tmp_path / "digest"), "model", tmp_path) == tmp_path / "digest"


def test_a_damaged_copy_is_fetched_again_and_leftovers_are_removed(artifact, store, downloads, tmp_path):
    folder = fetch_artifact(store.uri, "model", tmp_path)
    flip_a_bit(weights(folder))
    (folder / "config.json.0aF3b2c1").write_text("half of a killed download")
    downloads.clear()
    assert contents(fetch_artifact(store.uri, "model", tmp_path)) == contents(artifact())
    assert downloads == [weights(folder).name]


def test_damage_in_the_store_is_refused(store, tmp_path):
    store.put("config.json", b"{}")
    store.delete(["tokenizer.json"])
    with pytest.raises(RefusedError, match=r"tokenizer\.json is missing; config\.json is 2 bytes long"):
        fetch_artifact(store.uri, "model", tmp_path)


def test_a_cache_that_cannot_be_written_is_a_plain_failure(store, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SlipwayError, match=r"Cannot keep .* Check --cache") as failure:
        fetch_artifact(store.uri, "model", tmp_path / "file")
    assert failure.value.exit_code == 1


def test_a_folder_of_the_users_own_is_never_taken_for_a_cached_copy(store, tmp_path):
    (tmp_path / "digest").mkdir()
    (tmp_path / "digest" / "notes.txt").write_text("mine")
    with pytest.raises(RefusedError, match=r"holds notes\.txt"):
        fetch_artifact(store.uri, "model", tmp_path)
    assert contents(tmp_path / "digest") == {"notes.txt": b"mine"}


def test_an_empty_file_that_the_downloader_skipped_is_not_missed(artifact, tmp_path):
    folder = shutil.copytree(artifact(), tmp_path / "downloaded")
    files = json.loads((folder / MANIFEST).read_text())["files"]
    rewrite_manifest(files=files | {"merges.txt": FileRecord.from_bytes(b"").model_dump()})(folder / MANIFEST)
    assert fetch_artifact(str(folder), "model", tmp_path) == folder
    (folder / "merges.txt").write_text("a b")
    with pytest.raises(RefusedError, match=r"merges\.txt is 3 bytes long instead of 0"):
        fetch_artifact(str(folder), "model", tmp_path)
