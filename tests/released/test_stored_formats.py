"""Files of format 1 must open whole, and their stack keep its resources. Never rewrite them: add another format's."""

import json
import re
import subprocess
import time
from pathlib import Path

import pytest
import yaml

from components.planning.planner import Planner
from stack_state.records import SubmissionRecord
from storage.folder_store import FolderStore
from storage.manifest import MANIFEST, FileRecord, find_damage, read_manifest
from submission.errors import RefusedError
from submission.platform import Platform
from submission.spec import Spec
from tests.released.freeze import SUBMISSION
from tests.released.upgrade import report, within
from tests.support.gates import TINY_GATE
from tests.support.hub import running_hub
from tests.support.minio import free_port
from tests.support.slipway import Slipway

HERE = Path(__file__).parent
# As format_1_resources.json has them.
BACKEND, ROUTE_PORT, PREDICTOR_PORT = "a4c768dea7c2", "21658", "26881"
_EPOCH_SECONDS = re.compile(r"(?<![\d.])\d{10}(?=\.\d)")


def thaw_home(slipway, ports):
    """Its history ends a minute ago, since the journal forgets what is old."""
    text = (HERE / "format_1_home.json").read_text()
    shift = int(time.time()) - 60 - max(map(int, _EPOCH_SECONDS.findall(text)))
    text = _EPOCH_SECONDS.sub(lambda seconds: str(int(seconds[0]) + shift), text)
    values = {"HOME": slipway.home.root, "BACKEND": BACKEND, **ports}
    for name, content in json.loads(re.sub(r"@(\w+)@", lambda found: str(values[found[1]]), text)).items():
        if not name.endswith("/"):
            FolderStore(slipway.home.root).put(name, (content or "").encode())


def import_state(slipway, ports):
    text = (HERE / "format_1_resources.json").read_text()
    for stored, name in ((ROUTE_PORT, "ROUTE_PORT"), (PREDICTOR_PORT, "PREDICTOR_PORT")):
        text = re.sub(rf"\b{stored}\b", str(ports[name]), text)
    slipway.pulumi("stack", "init", "m_v1")
    salt = yaml.safe_load((slipway.folder / "project" / "Pulumi.m_v1.yaml").read_text())["encryptionsalt"]
    deployment = {
        "secrets_providers": {"type": "passphrase", "state": {"salt": salt}},
        "resources": json.loads(text.replace("@HOME@", str(slipway.home.root))),
    }
    (slipway.folder / "state.json").write_text(json.dumps({"version": 3, "deployment": deployment}))
    slipway.pulumi("stack", "import", "--file", slipway.folder / "state.json")


@pytest.fixture(scope="module")
def ports():
    """Another program may be listening on those that were stored."""
    return {name: free_port() for name in ("S3_PORT", "ROUTE_PORT", "PREDICTOR_PORT")}


@pytest.mark.heavy
def test_a_stored_stack_is_not_rebuilt_or_restarted_and_can_be_destroyed(tmp_path, ports):
    with running_hub() as hub, Slipway(tmp_path, HF_ENDPOINT=hub.url) as slipway:
        hub.down = True
        import_state(slipway, ports)

        file = tmp_path / "submission.yaml"
        file.write_text(SUBMISSION)
        slipway.pulumi("config", "set", "submission", file)
        slipway.pulumi("preview", "--expect-no-changes")
        slipway.platform(gate={**TINY_GATE, "requests": 3})
        steps = json.loads(slipway.pulumi("preview", "--json").stdout)["steps"]
        changed = {
            (step["op"], step["urn"].split("::")[2].rpartition(":")[2]) for step in steps if step["op"] != "same"
        }
        assert changed == {("update", "StressCheck"), ("update", "Record")}, "only the gate differs from the stored one"

        assert slipway.json("status", "m_v1")["status"] == "deployed"
        slipway.run("destroy", "m_v1")
        slipway.assert_nothing_left()


CLUSTER = {"target": "kubernetes", "namespace": "n", "image": "i", "models_bucket": "mmm", "rewards_bucket": "rrr"}
# Platform settings, a model's billions of parameters, and the class that the release gave it.
SIZED = {
    "small": ({}, 8, "small"),
    "medium": ({}, 30, "medium"),
    "large": ({}, 60, "large"),
    "large-2": ({}, 100, "large-2"),
    "today it would be moved": ({}, 20, "small"),
    "today it would be refused": ({"serving_classes": [{"name": "mine"}]}, 20, "mine"),
    "no GPU": ({"serving_classes": [{"name": "cpu", "gpus": 0}]}, 8, "cpu"),
    "a written 22": ({"serving_classes": [{"name": "l4", "gpu_memory_gib": 22}]}, 8, "l4"),
    "a written 24": ({"serving_classes": [{"name": "a10", "gpu_memory_gib": 24}]}, 8, "a10"),
}
_PLAN_AS_RELEASED = """
import json, sys
from checks import preflight
from components.planning import Planner
from submission.facts import ModelFacts
from submission.platform import Platform
from submission.spec import Spec

preflight.resolve = lambda *_, **__: "c" * 40
for settings, billions in json.load(sys.stdin):
    size = dict.fromkeys(["parameters", "source_bytes", "artifact_bytes"], billions * 10**9)
    shape = {"layers": 32, "heads": 32, "kv_heads": 8, "head_size": 128, "vocabulary": 32000}
    preflight.inspect = lambda *_, **__: ModelFacts(commit="c" * 40, architecture="llama", **size, **shape)
    plan = Planner(Platform(**settings)).plan(Spec(model_repo="acme/m"), "m_v1")
    print(json.dumps({"plan": json.loads(plan.model_dump_json()), "revision": plan.revision}))
"""


@pytest.fixture(scope="module")
def sized(release):
    """For each of SIZED, the plan that the release records and the revision that it deploys."""
    cases = json.dumps([(CLUSTER | settings, billions) for settings, billions, _ in SIZED.values()])
    lines = subprocess.check_output([release.python, "-I", "-c", _PLAN_AS_RELEASED], input=cases, text=True)
    records = zip(SIZED, lines.splitlines(), strict=True)
    return {name: (SubmissionRecord.read(line).plan, json.loads(line)["revision"]) for name, line in records}


@pytest.fixture(autouse=True)
def _hub_without_their_repos(monkeypatch, tiny_hub):
    """A plan that is made in this process asks the Hub whether the release built its artifact rightly."""
    monkeypatch.setenv("HF_ENDPOINT", tiny_hub.url)


def replanned(previous, settings, **params):
    spec = Spec(model_repo="acme/m", generation_params=params)
    plan = Planner(Platform(**CLUSTER | settings), previous).plan(spec, "m_v1")
    return SubmissionRecord.read(json.dumps({"plan": plan.model_dump(mode="json")})).plan


@pytest.mark.parametrize("case", SIZED)
def test_a_stack_that_was_sized_by_the_release_keeps_its_class_and_revision(sized, case):
    (stored, revision), (settings, _, name) = sized[case], SIZED[case]
    first = replanned(stored, settings)
    for plan in (stored, first, replanned(first, settings), replanned(stored, stored.platform.model_dump())):
        assert (plan.revision, plan.serving_class.name, plan.pod_config) == (revision, name, stored.pod_config)
        assert (plan.model, plan.platform.serving_classes) == (stored.model, stored.platform.serving_classes)


def test_correcting_a_classs_memory_or_adding_a_larger_class_restarts_nothing(sized):
    stored, revision = sized["a written 24"]
    corrected = [{"name": "a10", "gpu_memory_gib": 22}]
    assert replanned(stored, {"serving_classes": corrected}).revision == revision
    assert replanned(stored, {"serving_classes": [*corrected, {"name": "two", "gpus": 2}]}).revision == revision


def test_a_new_revision_is_sized_by_todays_figures(sized):
    moved = replanned(sized["today it would be moved"][0], {}, temperature=0.5).serving_class
    assert (moved.name, moved.gpu_memory_gib) == ("medium", 44)
    with pytest.raises(RefusedError, match=r"offers 19\.8 GiB"):
        replanned(sized["today it would be refused"][0], SIZED["today it would be refused"][0], temperature=0.5)


def test_a_stored_manifest_is_read_whole(tmp_path):
    store, stored = FolderStore(tmp_path), (HERE / "format_1_manifest.json").read_bytes()
    document = json.loads(stored)
    store.put(MANIFEST, stored)
    assert within(read_manifest(store).model_dump(mode="json"), document) == document
    for name, record in document["files"].items():
        store.put(name, bytes(record["size"]))
    assert find_damage(store) is None
    assert FileRecord.from_bytes(b"").xxh128 == "99aa06d3014798d86001c324468d497f", (
        "XXH3-128, as in the stored checksums"
    )


@pytest.fixture(scope="module")
def slipway(ports, tiny_hub, tmp_path_factory):
    """The stored home and state: `m_v1` is deployed, `m_v2` failed and `m_v3` is torn down. Its tests run in order."""
    with Slipway(tmp_path_factory.mktemp("stored"), HF_ENDPOINT=tiny_hub.url) as slipway:
        thaw_home(slipway, ports)
        import_state(slipway, ports)
        yield slipway


def test_the_homes_secrets_and_place_for_state_are_used(slipway, ports):
    variables = slipway.json("env")
    assert variables["PULUMI_BACKEND_URL"] == f"file://{slipway.home.root}/state"
    assert Path(variables["PULUMI_CONFIG_PASSPHRASE_FILE"]).read_text() == "frozen-passphrase"
    assert variables["AWS_ACCESS_KEY_ID"] == "frozen-s3-access-key"
    assert variables["AWS_SECRET_ACCESS_KEY"] == "frozen-s3-secret-key"
    assert f"http://127.0.0.1:{ports['S3_PORT']}" in variables.values()


def test_each_submission_is_listed(slipway):
    rows = slipway.json("ls")
    assert [(row["submission_id"], row["status"], row["model_repo"], row["developer_uid"]) for row in rows] == [
        ("m_v3", "torndown", "acme/tiny", "dev-3"),
        ("m_v2", "failed", "acme/tiny", "dev-2"),
        ("m_v1", "stopped", "acme/tiny", "acme"),
    ]
    gone, failed, deployed = rows
    assert "HTTP 500: the engine is not well" in failed["reason"]
    assert (gone["reason"], deployed["reason"], gone["url"], failed["url"]) == (None,) * 4
    assert deployed["url"].endswith("/v1/models/m-v1:predict") and deployed["created"] < deployed["updated"]
    for row in rows:
        assert within(slipway.json("status", row["submission_id"]), row) == row


@pytest.mark.parametrize(
    ("name", "logged", "reported"),
    [
        (
            "m_v1",
            ["[build] progress: built: 235 kB of w8a8", "[predictor 0a7f8649]", "m-v1 is ready"],
            ["deployed", "acme/judge", "build reward", "The stress check passed: 2 requests"],
        ),
        (
            "m_v2",
            ["[build] progress: built: 238 kB", "fake predictor: status:500", "[stress check] 3 of 3 requests"],
            ["failed", "dev-2", "build model", "the engine is not well", "fake predictor: status:500"],
        ),
        (
            "m_v3",
            ["[build] progress: built: 238 kB", "fake predictor: healthy"],
            ["torndown", "dev-3", "build model", "The stress check passed: 2 requests"],
        ),
    ],
)
def test_logs_and_reports_are_whole(slipway, name, logged, reported):
    logs, page = slipway.run("logs", name).stdout, report(slipway, name)
    assert [words for words in logged if words not in logs] == []
    assert [words for words in reported if words not in page] == []


def test_no_version_is_used_again(slipway):
    FolderStore(slipway.home.journal).put("m_v4/taken", b"")  # all that expiry leaves of one
    slipway.stand_in_predictor()
    assert slipway.json("submit", "m_v3")["submission_id"] == "m_v5"
    assert slipway.json("status", "m_v5")["developer_uid"] == "dev-3"


def test_destroy_clears_the_stacks_folder_and_keeps_the_journal(slipway):
    journal = set(slipway.home.journal.glob("*/**/*"))
    slipway.run("destroy", "m_v1", "m_v5")
    slipway.assert_nothing_left()
    assert journal <= set(slipway.home.journal.glob("*/**/*"))
    assert slipway.json("status", "m_v1")["status"] == "torndown"
