"""Many submissions side by side, on the real engine and MinIO, with the stand-in predictor."""

import json

import pytest

from tests.support.slipway import ask, finish


@pytest.fixture(autouse=True)
def _quick(slipway):
    slipway.stand_in_predictor()


@pytest.mark.parametrize("many", [2, pytest.param(10, marks=pytest.mark.faults)])
@pytest.mark.slow
def test_submissions_started_at_once_get_their_own_version_and_port_and_one_artifact(slipway, hub, tmp_path, many):
    file = slipway.submission("acme/tiny", name=None)
    running = [slipway.start("submit", file, "--json") for _ in range(many)]
    outputs = [json.loads(finish(process).stdout) for process in running]
    names = [output["submission_id"] for output in outputs]
    assert set(names) == {f"acme-tiny_v{version + 1}" for version in range(many)}
    assert len({output["url"].split("/")[2] for output in outputs}) == many
    assert len({(output["model_uri"], output["engine"]) for output in outputs}) == 1

    hub.requests.clear()
    slipway.run("destroy", f"acme-tiny_v{many}")
    again = slipway.json("submit", f"acme-tiny_v{many}", "--write", tmp_path)
    assert again["submission_id"] == f"acme-tiny_v{many + 1}"
    assert hub.weight_bytes == 0, "it should have used the artifact that is there"
    written = slipway.json("check", tmp_path / f"acme-tiny_v{many + 1}.yaml", "--offline")
    assert (written["model_name"], written["generation_params"]["best_of"]) == (again["submission_id"], 2)

    slipway.run("destroy", "acme-tiny_v1")
    assert ask(again["url"]).ok
    assert len(slipway.json("ls", "tiny", "--status", "deployed", "--developer", "acme")) == many - 1
    assert len(slipway.json("destroy", "--older-than", "0s", "--yes")) == many - 1
    slipway.assert_nothing_left()


@pytest.mark.slow
def test_nothing_of_anothers_is_touched_and_gc_finds_what_has_no_stack(slipway, minio, bucket, tmp_path):
    slipway.platform(s3={"endpoint": minio.endpoint}, models_bucket=bucket, rewards_bucket=bucket)
    slipway.environment.update(AWS_ACCESS_KEY_ID=minio.access_key, AWS_SECRET_ACCESS_KEY=minio.secret_key)
    store = slipway.bucket(bucket, minio)
    foreign = {
        "m-v10/weights": b"1",
        "m-v1_reward/weights": b"2",
        "theirs-v1/0123456789abcdef01234567/weights": b"3",
        "other-v1/slipway-owner.json": b'{"submission_id": "other_v1", "backend": "elsewhere"}',
    }
    for key, data in foreign.items():
        store.put(key, data)
    (tmp_path / "typo.yaml").write_text("model_rpo: acme/tiny")
    files = [slipway.submission("acme/tiny", name) for name in ("m_v1", "m-v1", "theirs_v1")]

    mine, twin, theirs, typo = slipway.json("up", *files, tmp_path / "typo.yaml", "--parallel", "1", code=2)
    assert "belongs to m_v1" in twin["error"]
    assert "objects that Slipway did not make" in theirs["error"]
    assert "did you mean model_repo?" in typo["error"]
    assert ask(mine["url"]).ok
    assert store.get(mine["model_uri"].removeprefix(store.uri) + "slipway-manifest.json")
    assert not slipway.home.s3.exists(), "no server of its own is needed"

    assert slipway.json("gc", "--remove") == []
    slipway.environment["PULUMI_BACKEND_URL"] = f"file://{tmp_path}"
    assert slipway.json("gc", "--remove") == []
    assert "this Pulumi backend holds nothing of it" in slipway.json("destroy", "m_v1", code=1)["error"]
    del slipway.environment["PULUMI_BACKEND_URL"]
    slipway.pulumi("stack", "rm", "m_v1", "--force", "--yes")
    (orphan,) = slipway.json("gc")
    assert f"{store.uri}m-v1/" in orphan["items"] and any("predictor" in item for item in orphan["items"])
    assert "`slipway gc --remove m_v1` removes these" in slipway.run("gc", "--remove").stdout
    assert ask(mine["url"]).ok
    slipway.run("gc", "--remove", "m_v1")
    assert {entry.key: store.get(entry.key) for entry in store.entries()} == foreign
    slipway.assert_nothing_left()
