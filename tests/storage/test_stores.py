"""One contract for a folder and for a prefix in a real MinIO; then what is particular to S3."""

import base64
import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from storage.manifest import MANIFEST, FileRecord, Manifest, find_damage, read_manifest, verify_file
from storage.s3_upload import PART_SIZE
from storage.store import S3Access, open_store
from submission.errors import SlipwayError


@pytest.fixture(params=["folder", "s3"])
def store_at(request, tmp_path, minio, bucket):
    return lambda name: open_store(f"s3://{bucket}/{name}" if request.param == "s3" else str(tmp_path / name), minio)


@pytest.fixture
def store(store_at):
    return store_at("m-v1")


def keys(store, prefix=""):
    return [entry.key for entry in store.entries(prefix)]


def test_a_place_that_is_not_there_is_empty(store):
    assert (store.get("a"), store.entry("a"), keys(store), store.folders()) == (None, None, [], [])
    store.delete(["a"])
    store.clear()


def test_objects_come_back(store, tmp_path):
    for key in ("b/2", "a b+ü", "b/1", "b-c"):
        store.put(key, key.encode())
    assert keys(store) == ["a b+ü", "b-c", "b/1", "b/2"] and keys(store, "b/") == ["b/1", "b/2"]
    assert store.folders() == ["b"] and store.entry("b-c") in store.entries()
    store.download("b/1", tmp_path / "copy")
    assert ((tmp_path / "copy").read_bytes(), store.get("a b+ü").decode()) == (b"b/1", "a b+ü")
    with pytest.raises(SlipwayError, match="absent"):
        store.download("absent", tmp_path / "copy")


def test_one_of_many_writers_is_first(store):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda number: store.put_if_absent("lock", b"%d" % number), range(8)))
    assert won.count(True) == 1 and store.get("lock") == b"%d" % won.index(True)


@pytest.mark.parametrize("size", [0, PART_SIZE, 2 * PART_SIZE + 5])
def test_a_stream_appears_whole_at_its_end(size, store):
    data = (bytes(range(251)) * (size // 251 + 1))[:size]
    with store.open_write("big", size) as write:
        for start in range(0, size, 3_000_000):
            write(memoryview(data)[start : start + 3_000_000])
        assert keys(store) == []
    with store.open_read("big") as stream:
        assert FileRecord.from_stream(stream) == FileRecord.from_bytes(data)


def test_a_stream_that_fails_leaves_what_was_there(store):
    store.put("big", b"old")
    with pytest.raises(KeyError), store.open_write("big", 2 * PART_SIZE) as write:
        write(bytes(PART_SIZE + 1))
        raise KeyError
    assert store.get("big") == b"old"
    assert not (store.uploads() if store.uri.startswith("s3:") else list(store.root.glob("big.*")))


def test_clearing_spares_the_neighbours(store_at):
    stores = [store_at(name) for name in ("m-v1", "m-v10", "m-v1_reward")]
    for store in stores:
        store.put("a/b", b"x")
    stores[0].clear()
    assert [keys(store) for store in stores] == [[], ["a/b"], ["a/b"]]


def test_damage_is_named(store):
    assert find_damage(store) == f"{MANIFEST} is missing" and read_manifest(store) is None
    files = {name: FileRecord.from_bytes(b"1234") for name in "abcde"}
    store.put(MANIFEST, Manifest(commit="c", profile="none", files=files).model_dump_json().encode())
    assert find_damage(store) == "a is missing; b is missing; c is missing; so are 2 more files"
    for name in files:
        store.put(name, b"1234")
    assert find_damage(store) is None
    store.put("b", b"12")
    assert find_damage(store) == "b is 2 bytes long instead of 4"


def test_a_manifest_cannot_name_a_file_outside_its_folder(store):
    store.put(MANIFEST, b'{"commit": "c", "profile": "none", "files": {"../x": {"size": 1, "xxh128": ""}}}')
    assert find_damage(store) == f"{MANIFEST} is damaged"
    with pytest.raises(SlipwayError, match="is damaged"):
        read_manifest(store)


def test_a_local_copy_is_verified(tmp_path):
    path, record = tmp_path / "file", FileRecord.from_bytes(b"1234")
    assert verify_file(path, record) == "file is missing"
    for data, problem in ((b"1234", None), (b"1235", "file does not match its checksum")):
        path.write_bytes(data)
        assert verify_file(path, record) == problem


class TestS3:
    @pytest.fixture
    def store(self, proxy, bucket):
        return open_store(f"s3://{bucket}/m-v1", proxy.access)

    def test_more_than_a_thousand_keys(self, minio, bucket):
        store, names = open_store(f"s3://{bucket}/m-v1", minio), [f"{number:04}/k" for number in range(1005)]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda name: store.put(name, b""), names))
        assert keys(store) == names and len(store.folders()) == 1005
        store.clear()
        assert keys(store) == []

    def test_a_key_that_is_not_deleted_is_an_error(self, store, proxy):
        for key in ("a", "held-1", "held-2"):
            store.put(key, b"x")
        proxy.undeletable = "held"
        with pytest.raises(SlipwayError, match=r"would not delete 2 of .* m-v1/held-1: AccessDenied"):
            store.clear()
        assert keys(store) == ["held-1", "held-2"]

    def test_unfinished_uploads_go_with_their_own_prefix(self, store, bucket):
        for key in ("m-v1/a", "m-v1/b", "m-v10/a"):
            store.client.create_multipart_upload(Bucket=bucket, Key=key)
        store.abort_uploads(["a"])
        assert [key for key, _ in store.uploads()] == ["b"]
        store.clear()
        assert [key for key, _ in store.with_prefix("").uploads()] == ["m-v10/a"]

    def test_a_bucket_is_made_once(self, minio, bucket):
        store = open_store(f"s3://{bucket}-new/x", minio)
        assert not store.bucket_exists() and keys(store) == []
        store.ensure_bucket()
        store.ensure_bucket()
        assert store.bucket_exists()

    def test_a_store_that_is_down_or_full_is_not_taken_for_empty(self, store, proxy):
        proxy.full = True
        with pytest.raises(SlipwayError, match=f"Cannot write a to {store.uri}: XMinioStorageFull"):
            store.put("a", b"x")
        proxy.down = True
        for action in (lambda: store.get("a"), lambda: keys(store), store.clear, store.bucket_exists):
            with pytest.raises(SlipwayError, match=store.uri):
                action()

    def test_an_endpoint_that_is_no_url(self, minio):
        with pytest.raises(SlipwayError, match="must be a URL"):
            open_store("s3://bucket", replace(minio, endpoint="no url"))

    def test_a_wrong_key_is_named_but_not_shown(self, minio, bucket):
        access = replace(minio, secret_key="wrong-secret")
        with pytest.raises(SlipwayError, match="SignatureDoesNotMatch") as failure:
            open_store(f"s3://{bucket}", access).get("a")
        assert "wrong-secret" not in f"{failure.value} {access}"


def test_keys_that_are_set_after_a_first_use_are_taken(minio, bucket, monkeypatch):
    by_variables = S3Access(minio.endpoint, minio.region)
    with pytest.raises(SlipwayError, match="Unable to locate credentials"):
        open_store(f"s3://{bucket}", by_variables).get("key")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", minio.access_key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", minio.secret_key)
    assert open_store(f"s3://{bucket}", by_variables).get("key") is None


def test_no_concurrent_update_is_lost(store):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: store.update("count", lambda old: (old or b"") + b"%x" % number), range(16)))
    assert sorted(store.get("count")) == list(b"0123456789abcdef")
    store.update("count", lambda _: None)
    store.update("absent", lambda _: None)
    assert keys(store) == ["count"] and len(store.get("count")) == 16


def test_a_deletion_carries_the_md5_that_older_stores_require(minio, bucket):
    store, sent = open_store(f"s3://{bucket}/m-v1", minio), []

    def record(request, **_):
        sent.append((request.headers["Content-MD5"], request.body))

    store.put("a", b"1")
    store.client.meta.events.register("before-send.s3.DeleteObjects", record)
    store.delete(["a"])
    store.client.meta.events.unregister("before-send.s3.DeleteObjects", record)
    ((header, body),) = sent
    assert base64.b64decode(header) == hashlib.md5(body).digest() and keys(store) == []


def test_clearing_a_versioned_bucket_leaves_no_version_under_the_prefix(minio, bucket):
    store, neighbour = (open_store(f"s3://{bucket}/{name}", minio) for name in ("m-v1", "m-v10"))
    store.put("from before versioning", b"0")
    store.client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    for store_at in (store, neighbour):
        for key, data in (("weights", b"1"), ("weights", b"2"), ("deleted", b"3")):
            store_at.put(key, data)
        store_at.delete(["deleted"])
    store.clear()
    left = store.client.list_object_versions(Bucket=bucket)
    assert sorted(each["Key"] for each in left["Versions"]) == ["m-v10/deleted", "m-v10/weights", "m-v10/weights"]
    assert [each["Key"] for each in left["DeleteMarkers"]] == ["m-v10/deleted"]


def test_versions_that_a_lock_protects_stay_deleted_and_stop_no_teardown(minio, bucket):
    store = open_store(f"s3://{bucket}-locked/m-v1", minio)
    store.client.create_bucket(Bucket=store.bucket, ObjectLockEnabledForBucket=True)
    store.client.put_object(Bucket=store.bucket, Key="m-v1/weights", Body=b"1", ObjectLockLegalHoldStatus="ON")
    store.clear()
    assert keys(store) == [] and len(store.client.list_object_versions(Bucket=store.bucket)["Versions"]) == 1
