"""One platform and one stack, from `platform up` to `platform destroy`, through the real command and engine.

The tests are the chapters of one story, and run in order. Submissions are deployed by a user who has only the role that
the platform stack makes.
"""

import base64
import json
from types import SimpleNamespace

import pytest

from storage.store import open_store
from tests.cluster.rig.client import path_of
from tests.cluster.rig.cluster import Operator
from tests.support.hub import TOKEN
from tests.support.slipway import finish
from tests.support.traffic import traffic

# Text that Kubernetes, Go templates or a shell would take for their own.
TEMPLATE = "$(SLIPWAY_API_KEY) $$ {{ .Name }} ${bot_name}: {memory}\n"


@pytest.fixture(scope="module")
def story(cluster, tiny_hub, tmp_path_factory):
    folder, settings = tmp_path_factory.mktemp("story"), cluster.settings() | {"image": "serve:real"}
    with (
        Operator(folder / "admin", cluster, settings, tiny_hub, "admin") as admin,
        Operator(folder / "first", cluster, settings, tiny_hub) as first,
        Operator(folder / "teammate", cluster, settings, tiny_hub, context="another-name") as teammate,
    ):
        admin.give_pod_keys()
        first.environment.update(HF_TOKEN=TOKEN)
        yield SimpleNamespace(admin=admin, first=first, teammate=teammate, namespace=first.namespace, said="")


def submission(operator, **params):
    return operator.submission("acme/gated", formatter={"memory_template": TEMPLATE}, generation_params=params)


def job_uids(cluster, namespace):
    return [job["metadata"]["uid"] for job in cluster.admin.items("batch/v1", "Job", namespace)]


def load(cluster, url):
    return traffic(lambda: cluster.ask(url))


def test_the_platform_comes_up(story, cluster):
    result = story.admin.run("platform", "up", "--json")
    story.said += result.text
    assert json.loads(result.stdout)["namespace"] == story.namespace
    labels = cluster.admin.get(path_of("v1", "Namespace", name=story.namespace))["metadata"]["labels"]
    assert labels["pod-security.kubernetes.io/enforce"] == "restricted"
    bucket = story.admin.objects()
    rules = bucket.client.get_bucket_lifecycle_configuration(Bucket=bucket.bucket)["Rules"]
    assert [rule["Expiration"] for rule in rules if rule["ID"] == "old-journals"] == [{"Days": 90}]
    assert cluster.admin.get(path_of("v1", "Secret", story.namespace, "slipway.api-key"))
    (story.key,) = story.first.run("platform", "key").stdout.splitlines()


def test_the_job_quantizes_and_the_service_answers(story, cluster):
    result = story.first.run("up", submission(story.first), "--json")
    story.said += result.text
    story.outputs = outputs = json.loads(result.stdout)
    assert outputs["url"] == f"http://m-v1.{story.namespace}.svc.cluster.local/v1/models/m-v1:predict"
    config = json.loads(open_store(outputs["model_uri"], cluster.store).get("config.json"))
    assert config["quantization_config"]["format"] == "pack-quantized"
    assert open_store(outputs["model_uri"], cluster.store).get("merges.txt") == b""
    assert "build model: " in result.stderr and "endpoint: done in " in result.stderr
    assert cluster.network.forwarded, "a laptop reaches the pod through the API server"

    assert cluster.ask(outputs["url"], Authorization=None).status_code == 401
    prompt = cluster.ask(outputs["url"], Authorization=f"Bearer {story.key}").json()["predictions"][0]["model_input"]
    assert prompt.startswith("$(SLIPWAY_API_KEY)")


def test_logs_show_the_build_and_the_predictor(story):
    result = story.first.run("logs", "m_v1")
    story.said += result.text
    assert "[build] progress: built: " in result.stdout
    assert f"[predictor {story.outputs['revision']}" in result.stdout


def test_the_platform_cannot_be_destroyed_under_a_submission(story, cluster):
    assert "still holds m_v1" in story.admin.run("platform", "destroy", code=2).text
    assert cluster.admin.get(path_of("v1", "ServiceAccount", story.namespace, "slipway-predictor"))


def test_a_teammate_updates_it_and_no_request_is_lost(story, cluster):
    """With another home, checkout, context name and build image, and with no Hub token."""
    story.first.kubeconfig.unlink()
    story.teammate.platform(build_image="build:missing")
    jobs, before = job_uids(cluster, story.namespace), story.outputs
    with load(cluster, before["url"]) as answers:
        result = story.teammate.run("up", submission(story.teammate, temperature=0.5), "--json")
    story.said += result.text
    story.outputs = after = json.loads(result.stdout)
    assert after["url"] == before["url"]
    assert list(dict.fromkeys(answers)) == [before["revision"], after["revision"]]
    assert [each["metadata"]["name"] for each in cluster.services(story.namespace)] == [f"m-v1-{after['revision']}"]
    assert job_uids(cluster, story.namespace) == jobs


def test_a_failed_update_leaves_the_old_version_answering(story, cluster):
    """The new predictor's replies have the wrong shape."""
    story.teammate.platform(image="serve:fake.wrong_shape")
    before = cluster.contents(story.namespace)
    with load(cluster, story.outputs["url"]) as answers:
        result = story.teammate.run("up", submission(story.teammate, temperature=0.5), code=1)
    story.said += result.text
    assert "model_output" in result.stderr and "still serving" in result.stderr
    assert set(answers) == {story.outputs["revision"]}
    assert cluster.contents(story.namespace) == before


def test_up_repairs_a_deleted_service_and_an_altered_artifact(story, cluster):
    story.teammate.platform()
    artifact = open_store(story.outputs["model_uri"], cluster.store)
    whole = artifact.get("config.json")
    artifact.put("config.json", b" " * len(whole))
    cluster.remove(cluster.services(story.namespace)[0])
    story.teammate.environment["HF_TOKEN"] = TOKEN
    result = story.teammate.run("up", submission(story.teammate, temperature=0.5))
    story.said += result.text
    assert artifact.get("config.json") == whole
    assert "stress check: done" in result.stderr
    assert cluster.ask(story.outputs["url"]).headers["X-Slipway-Revision"] == story.outputs["revision"]


def test_secrets_and_paths_are_nowhere_to_be_read(story, cluster):
    state = open_store(f"s3://{story.namespace}-state", cluster.store)
    stored = b"".join(state.get(entry.key) for entry in state.entries(".pulumi/stacks/")).decode()
    journal = b"".join(story.first.objects().get(entry.key) for entry in story.first.objects().entries("_history/"))
    declared = json.dumps([cluster.services(story.namespace), cluster.admin.items("v1", "Pod", story.namespace)])
    assert "InferenceService" in stored and "ServiceAccount" in stored
    for secret in (TOKEN, story.key, cluster.store.secret_key, cluster.plane.tokens["deployer"]):
        for form in (secret, base64.b64encode(secret.encode()).decode()):
            for text in (story.said, stored, journal.decode(), declared):
                assert form not in text
    # Later releases of Pulumi copy the config, which names the two files, into their own provider.
    checkpoint = json.loads(state.get(".pulumi/stacks/slipway/m_v1.json"))["checkpoint"]["latest"]
    ours = [each for each in checkpoint["resources"] if each["type"] != "pulumi:providers:pulumi-python"]
    assert str(story.first.folder.parent) not in json.dumps(ours)


def test_two_destroys_at_once_leave_only_the_journal(story, cluster):
    cluster.plane.kubeconfig(story.first.kubeconfig, "deployer")
    for process in [operator.start("destroy", "m_v1") for operator in (story.first, story.teammate)]:
        assert "m_v1 is torn down" in finish(process).stdout
    story.first.assert_only_the_journal_is_left()
    state = open_store(f"s3://{story.namespace}-state", cluster.store)
    assert [entry.key for entry in state.entries() if "m_v1" in entry.key] == []


def test_the_platform_goes_and_its_buckets_stay(story, cluster):
    assert story.admin.json("platform", "destroy") == {"status": "torndown", "buckets_kept": True}
    assert cluster.admin.get(path_of("v1", "Namespace", name=story.namespace)) is None
    assert story.admin.objects().get("_history/m_v1/taken") == b""
