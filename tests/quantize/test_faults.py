"""Builds from a faulty stand-in Hub, through a faulty proxy, into a real MinIO."""

import time
from email.utils import formatdate
from math import inf

import pytest

from quantize.build import build
from storage import hub_transport
from storage.manifest import MANIFEST, find_damage, verify_file
from storage.store import open_store
from submission.errors import RefusedError, SlipwayError
from tests.support.checkpoints import split_in_shards
from tests.support.hub import TOKEN

pytestmark = pytest.mark.heavy

MIB = 2**20


@pytest.fixture(scope="module")
def expected(sizeable, tmp_path_factory):
    return build(str(sizeable), str(tmp_path_factory.mktemp("expected"))).manifest.files


@pytest.fixture
def from_hub(hub, sizeable, expected, tmp_path):
    hub.publish("acme/m", sizeable, copy=False)

    def run(**options):
        assert build("acme/m", str(tmp_path / "out"), **options).manifest.files == expected

    return run


@pytest.fixture
def tiny_from_hub(hub, llama, tmp_path):
    hub.publish("acme/m", llama)
    return lambda **options: build("acme/m", str(tmp_path / "out"), **options)


@pytest.fixture
def store(minio, bucket):
    return open_store(f"s3://{bucket}/m-v1/", minio)


def weights_size(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def test_hub_to_s3_reads_each_byte_once_and_gives_the_same_artifact(hub, sizeable, expected, store, proxy, tmp_path):
    commit = hub.publish("acme/m", sizeable, copy=False)
    manifest = build("acme/m", store.uri, access=proxy.access).manifest
    assert (manifest.commit, manifest.files) == (commit, expected)
    assert hub.weight_bytes < weights_size(sizeable) + MIB and len(hub.requests) < 30
    assert [request.path for request in proxy.requests if request.method == "PUT"][-1].endswith(MANIFEST)
    assert any("partNumber=2" in request.path for request in proxy.requests)
    assert {entry.key for entry in store.entries()} == {MANIFEST, *expected} and not store.uploads()
    for name, record in expected.items():
        store.download(name, tmp_path / name)
        assert verify_file(tmp_path / name, record) is None


@pytest.mark.parametrize("path", ["/revision/", "/tree/", "config.json", ".safetensors"])
@pytest.mark.parametrize("status", [408, 429, 500, 503])
def test_a_transient_status_is_retried(status, path, hub, tiny_from_hub):
    fault = hub.fail(status, path, times=3)
    assert tiny_from_hub().how == "built" and fault.times == 0


@pytest.mark.parametrize(
    ("status", "error"), [(401, RefusedError), (404, RefusedError), (400, SlipwayError), (416, SlipwayError)]
)
def test_a_permanent_status_is_not_retried(status, error, hub, tiny_from_hub):
    hub.fail(status, ".safetensors", times=inf)
    with pytest.raises(error, match="acme/m"):
        tiny_from_hub()
    assert sum(".safetensors" in request.path for request in hub.requests) == 1


@pytest.mark.parametrize("header", ["seconds", "date", "RateLimit"])
def test_it_waits_as_long_as_it_is_asked_to(header, hub, tiny_from_hub, monkeypatch):
    waits = []
    monkeypatch.setattr(hub_transport.Transport, "_sleep", lambda _, seconds: waits.append(seconds))
    value = {"seconds": "200", "date": formatdate(time.time() + 200, usegmt=True), "RateLimit": '"api";r=0;t=200'}[
        header
    ]
    hub.fail(429, headers={header if header == "RateLimit" else "Retry-After": value})
    tiny_from_hub()
    assert len(waits) == 1 and 100 < waits[0] <= 200


def test_a_window_with_requests_left_is_not_waited_out(hub, tiny_from_hub, monkeypatch):
    waits = []
    monkeypatch.setattr(hub_transport.Transport, "_sleep", lambda _, seconds: waits.append(seconds))
    hub.fail(429, headers={"RateLimit": '"api";r=40;t=200'})
    tiny_from_hub()
    assert len(waits) == 1 and waits[0] < 5


@pytest.mark.parametrize(
    ("status", "message", "code"),
    [(402, "Storage limit reached.", 1), (403, "Access to this resource is disabled.", 2)],
)
def test_the_hubs_own_message_is_passed_on(status, message, code, hub, tiny_from_hub):
    hub.fail(status, times=inf, headers={"X-Error-Message": message})
    with pytest.raises(SlipwayError, match=f"acme/m: {message}") as caught:
        tiny_from_hub()
    assert caught.value.exit_code == code


def test_it_does_not_wait_for_hours(hub, tiny_from_hub):
    hub.fail(429, headers={"Retry-After": "7200"})
    with pytest.raises(SlipwayError, match="HTTP 429, and asks to retry in 7200 s"):
        tiny_from_hub()


@pytest.mark.parametrize("kind", ["reset", "short", "stall"])
def test_a_broken_transfer_goes_on_from_where_it_stopped(kind, hub, from_hub, sizeable, monkeypatch):
    if kind == "stall":
        monkeypatch.setattr(hub_transport, "TIMEOUT", (10, 1))
    fault = hub.fail(kind, after=9 * MIB + 1, times=3)
    from_hub()
    assert fault.times == 0
    # A reset also discards what lay unread in the socket.
    assert hub.weight_bytes < weights_size(sizeable) + (3 * 8 if kind == "reset" else 2) * MIB


def test_a_transfer_that_makes_progress_survives_any_number_of_faults(hub, tiny_from_hub):
    hub.fail("short", ".safetensors", after=5000, times=inf)
    assert tiny_from_hub().how == "built"
    starts = [int(request.range[6:].split("-")[0]) for request in hub.requests if request.host == "cdn"]
    assert starts[:3] == [0, 5000, 10000] and len(starts) > 3 * hub_transport.PATIENT_ATTEMPTS


def test_an_expired_address_is_renewed_at_the_hub(hub, tiny_from_hub):
    hub.fail("expired", times=2)
    tiny_from_hub()
    assert [request.host for request in hub.requests if ".safetensors" in request.path][:6] == ["hub", "cdn"] * 3


def test_a_lasting_fault_is_named_without_the_signed_address(hub, tiny_from_hub, tmp_path):
    hub.fail("reset", ".safetensors", times=inf)
    with pytest.raises(
        SlipwayError, match=r"model\.safetensors of acme/m@\w{7} from 127.0.0.1:\d+ after 10"
    ) as failure:
        tiny_from_hub()
    assert failure.value.exit_code == 1 and "secret" not in str(failure.value)
    assert not (tmp_path / "out" / MANIFEST).exists()


def test_a_server_that_ignores_ranges_is_read_once(hub, from_hub):
    hub.ignore_ranges = True
    from_hub()
    # One for each file's header, and one for its data.
    assert sum(request.host == "cdn" for request in hub.requests) == 2 * 3


@pytest.mark.parametrize("ignore_ranges", [False, True])
def test_bin_shards_stream_from_the_hub(ignore_ranges, hub, llama, tmp_path):
    split_in_shards(llama, stem="pytorch_model", ending="bin")
    hub.publish("acme/m", llama)
    hub.ignore_ranges = ignore_ranges
    assert build("acme/m", str(tmp_path / "a")).manifest.files == build(str(llama), str(tmp_path / "b")).manifest.files


def test_the_token_never_follows_a_redirect_to_another_host(hub, llama, tmp_path):
    hub.publish("acme/m", llama, private=True)
    hub.fail(307, "config.json", headers={"Location": "/acme/m/resolve/main/config.json"})
    build("acme/m", str(tmp_path / "out"), token=TOKEN)
    assert {(request.host, request.authorization) for request in hub.requests} == {
        ("hub", f"Bearer {TOKEN}"),
        ("cdn", None),
    }


def test_a_redirect_loop_ends(hub, tiny_from_hub):
    hub.fail(302, times=inf, headers={"Location": "/again"})
    with pytest.raises(SlipwayError, match="redirects in a loop"):
        tiny_from_hub()


@pytest.mark.parametrize("kind", [500, "reset", "lost"])
def test_transient_s3_faults_at_every_step(kind, sizeable, expected, store, proxy):
    steps = [("PUT", "claim"), ("PUT", "partNumber=2"), ("POST", "uploadId"), ("PUT", MANIFEST), ("GET", "list-type")]
    faults = [proxy.fail(kind, method=method, path=path) for method, path in [*steps, ("POST", "?uploads")]]
    assert build(str(sizeable), store.uri, access=proxy.access).manifest.files == expected
    assert not any(fault.times for fault in faults)
    assert find_damage(store) is None and not store.uploads()


@pytest.mark.parametrize(("status", "code"), [(507, "XMinioStorageFull"), (403, "AccessDenied"), (503, "SlowDown")])
def test_a_lasting_s3_fault_leaves_no_manifest_and_no_upload(status, code, sizeable, store, proxy, monkeypatch):
    monkeypatch.setattr("quantize.thread_pool.GRACE_SECONDS", 120)
    proxy.fail(status, method="PUT", path="partNumber=2", times=inf)
    with pytest.raises(SlipwayError, match=rf"Cannot write model-0.* to {store.uri}: {code}"):
        build(str(sizeable), store.uri, access=proxy.access)
    assert store.get(MANIFEST) is None and not store.uploads()


def test_a_shard_that_is_deleted_during_the_build_is_noticed(llama, store, proxy):
    proxy.fail(lambda: store.delete(["model-00001-of-00001.safetensors"]), method="PUT", path="index.json")
    with pytest.raises(SlipwayError, match=r"model-00001-of-00001\.safetensors vanished"):
        build(str(llama), store.uri, access=proxy.access)
    assert store.get(MANIFEST) is None


def test_a_folder_that_changes_during_the_build_is_refused(llama, store, proxy):
    proxy.fail(lambda: (llama / "config.json").write_text("{}"), method="PUT", path="claim")
    with pytest.raises(RefusedError, match="changed while it was read"):
        build(str(llama), store.uri, access=proxy.access)
    assert [entry.key for entry in store.entries()] == [".slipway-build/claim.json"]
