import socket
import stat
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psutil
import requests

from stack_state.home import Home
from storage.manifest import CLAIM_KEY, BuildClaim, remove_artifact
from storage.store import open_store
from targets import processes
from targets.local.s3_server import S3Server


def test_one_private_server_that_survives_a_reboot_and_stops_with_the_last_stack(tmp_path):
    home = Home(tmp_path / "home")
    server = S3Server(home)
    try:
        with ThreadPoolExecutor(4) as pool:
            (access,) = set(pool.map(lambda _: S3Server(home).ensure(), range(4)))
        (process,) = (each for each in processes.tagged(home.root) if each.name() == "minio")
        assert {c.laddr.ip for c in process.connections() if c.status == psutil.CONN_LISTEN} <= {"127.0.0.1", "::1"}
        assert access.secret_key not in " ".join(process.cmdline())
        assert {stat.S_IMODE(path.stat().st_mode) for path in (home.root / "secrets").iterdir()} == {0o600}
        store = open_store("s3://kept", access)
        store.ensure_bucket()
        store.put("key", b"value")
        assert requests.get(f"{access.endpoint}/kept/key", timeout=60).status_code == 403

        processes.stop(home.root, grace=0)
        with socket.create_server(("127.0.0.1", urlsplit(access.endpoint).port)):
            assert open_store("s3://kept", server.ensure()).get("key") == b"value"

        stack = home.make(home.stacks / "m_v1.abc")
        server.stop_if_unused()
        assert server.is_running()
        stack.rmdir()
        server.stop_if_unused()
        assert not server.is_running()
    finally:
        processes.stop(home.root, grace=0)


def test_an_upload_from_before_a_reboot_goes_with_its_artifact(tmp_path):
    home = Home(tmp_path / "home")
    try:
        store = open_store("s3://models/m-v1/digest/", S3Server(home).ensure())
        store.ensure_bucket()
        store.put(CLAIM_KEY, BuildClaim(names=["shard"]).model_dump_json().encode())
        store.client.create_multipart_upload(Bucket="models", Key="m-v1/digest/shard")
        processes.stop(home.root, grace=0)
        store = open_store(store.uri, S3Server(home).ensure())
        assert len(store.uploads("shard")) == 1
        remove_artifact(store)
        assert (store.uploads("shard"), list(store.entries())) == ([], [])
    finally:
        processes.stop(home.root, grace=0)
