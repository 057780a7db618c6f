"""One stack's life on the real engine, MinIO, quantizer and predictor, with a tiny model."""

import threading
from contextlib import contextmanager

import pytest
import requests

from stack_state.journal import Journal
from storage.store import open_store
from tests.support.checkpoints import tiny_checkpoint, tiny_classifier
from tests.support.gates import TINY_GATE
from tests.support.hub import TOKEN
from tests.support.slipway import PREDICTOR, PULUMI_FAILED, ask


@contextmanager
def steady_client(url):
    """Asks without pause, over one kept connection. Yields the revision, or the failure, of each request."""
    outcomes, done = [], threading.Event()

    def run():
        with requests.Session() as session:
            while not done.is_set():
                try:
                    reply = ask(url, session)
                    outcomes.append(reply.headers["X-Slipway-Revision"] if reply.ok else reply.text)
                except requests.RequestException as error:
                    outcomes.append(repr(error))

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield outcomes
    finally:
        done.set()
        thread.join()


def stages(slipway, name="m_v1"):
    events = Journal(open_store(str(slipway.home.journal))).stack(name).events()
    return [event.name for event in events if event.kind == "stage" and event.name != "preflight"]


def test_updates_change_only_what_they_must_and_lose_no_request(slipway, hub, tmp_path):
    first = slipway.json("up", slipway.submission("acme/tiny"))
    moved = hub.publish("acme/tiny", tiny_checkpoint(tmp_path / "retrained", seed=1))

    hub.down = True
    with steady_client(first["url"]) as outcomes:
        warmer = slipway.json("up", slipway.submission("acme/tiny", generation_params={"temperature": 0.5}))
    assert list(dict.fromkeys(outcomes)) == [first["revision"], warmer["revision"]]
    assert [warmer[key] for key in ("url", "model_uri", "model_commit")] == [
        first[key] for key in ("url", "model_uri", "model_commit")
    ]
    assert stages(slipway)[4:] == ["endpoint", "stress check"]
    assert len(slipway.processes(PREDICTOR)) == 1

    slipway.platform(gate={**TINY_GATE, "requests": 3})
    stricter = slipway.json("up", tmp_path / "m_v1.yaml")
    assert (stricter["revision"], stricter["stress"]["count"]) == (warmer["revision"], 3)
    assert stages(slipway)[6:] == ["stress check"]

    hub.heal()
    slipway.platform(gate={**TINY_GATE, "latency": {"p50": 0.0001}})
    with steady_client(first["url"]) as outcomes:
        failed = slipway.run("up", tmp_path / "m_v1.yaml", "--update-source", code=1)
    assert set(outcomes) == {warmer["revision"]}
    assert "p50" in failed.text and "last good version is still serving" in failed.text
    status = slipway.json("status", "m_v1")
    assert (status["status"], status["model_commit"]) == ("deployed", first["model_commit"])
    assert "p50" in status["reason"]
    assert len(slipway.bucket().folders("_artifacts/")) == len(slipway.processes(PREDICTOR)) == 1

    slipway.platform()
    newer = slipway.json("up", tmp_path / "m_v1.yaml", "--update-source")
    assert (newer["model_commit"], newer["url"]) == (moved, first["url"])
    (digest,) = slipway.bucket().folders("_artifacts/")
    assert newer["model_uri"].endswith(f"/{digest}/")
    assert [path.name for path in slipway.home.engines.glob("*/cache/*/*") if path.is_dir()] == [digest]

    (tmp_path / "m_v1.yaml").unlink()
    hub.down = True
    assert slipway.json("deactivate", "m_v1")["url"] is None
    assert slipway.processes(PREDICTOR) == []
    assert slipway.json("ls")[0]["status"] == "inactive"
    assert slipway.json("redeploy", "m_v1")["url"] == first["url"]
    assert ask(first["url"]).ok
    assert stages(slipway).count("build model") == 3

    slipway.run("destroy", "m_v1")
    slipway.assert_nothing_left()


@pytest.mark.slow
def test_up_repairs_only_what_is_broken_and_keeps_secrets(slipway, hub, tiny, tmp_path):
    key = "key-5be1c0de"
    hub.publish("acme/gated", tiny, gated=True)
    hub.publish("acme/judge", tiny_classifier(tmp_path / "judge"))
    slipway.platform(default_reward={"repo": "acme/judge"})
    slipway.environment.update(HF_TOKEN=TOKEN, SLIPWAY_API_KEY=key)
    file = slipway.submission("acme/gated")
    result = slipway.run("up", file)
    assert "Tear it down: slipway destroy m_v1" in result.stdout and "Assistant:" in result.stdout
    first = slipway.json("status", "m_v1")
    assert first["reward_uri"].startswith("s3://slipway-rewards/_artifacts/")
    assert ask(first["url"]).status_code == 401
    assert ask(first["url"], headers={"Authorization": f"Bearer {key}"}).json()["predictions"][0]["reward_input"]

    del slipway.environment["SLIPWAY_API_KEY"]
    artifact = open_store(first["model_uri"], slipway.s3())
    config = artifact.get("config.json")
    artifact.put("config.json", config.upper())
    result.text += slipway.run("up", file).text
    assert artifact.get("config.json") == config
    assert stages(slipway)[5:] == ["build model"]

    slipway.stand_in_predictor()
    slipway.reboot()
    assert slipway.json("up", file)["url"] == first["url"]
    assert stages(slipway)[6:] == ["engine", "endpoint", "stress check"]
    assert "[build]" in slipway.run("logs", "m_v1").stdout

    written = b"".join(path.read_bytes() for path in slipway.home.root.rglob("*") if path.is_file())
    for secret in (TOKEN, key):
        assert secret not in result.text
        assert secret.encode() not in written
        assert slipway.processes(secret) == []
    assert not any("HF_TOKEN" in process.environ() for process in slipway.processes())

    slipway.reboot()
    slipway.run("destroy", file)
    slipway.assert_nothing_left()


@pytest.mark.slow
def test_a_stack_keeps_its_developer_its_place_and_its_version_under_plain_pulumi(slipway):
    slipway.stand_in_predictor()
    file = slipway.submission("acme/tiny", developer_uid="dev-1")
    slipway.pulumi("stack", "init", "m_v1")
    slipway.pulumi(
        "config", "set-all", "--plaintext", f"submission={file}", "--plaintext", f"platform={slipway.platform_file}"
    )
    slipway.pulumi("up", "--yes", "--skip-preview")
    first = slipway.json("status", "m_v1")

    slipway.submission("acme/tiny", developer_uid="dev-2")
    refused = slipway.run("up", file, code=2).text
    assert "belongs to the developer dev-1" in refused and "Nothing was changed" in refused

    slipway.submission("acme/tiny", developer_uid="dev-1", generation_params={"top_k": 7})
    slipway.platform(target="kubernetes", namespace="n", image="i", models_bucket="aaa", rewards_bucket="bbb")
    assert "target was local and is now kubernetes" in slipway.pulumi("preview", code=PULUMI_FAILED).text

    slipway.platform()
    assert "top_k: 40 => 7" in " ".join(slipway.pulumi("preview", "--diff").text.split()).replace(" :", ":")
    slipway.stand_in_predictor("wrong_shape")
    assert "model_output" in slipway.pulumi("up", "--yes", "--skip-preview", code=PULUMI_FAILED).text
    assert (
        slipway.json("status", "m_v1")["revision"]
        == ask(first["url"]).headers["X-Slipway-Revision"]
        == first["revision"]
    )
    assert len(slipway.processes(PREDICTOR)) == 2

    slipway.pulumi("destroy", "--yes", "--skip-preview")
    slipway.assert_nothing_left()
