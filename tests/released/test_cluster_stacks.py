"""A platform and a submission that the release put on a cluster, under today's code.

The tests run in order. The pods run the release until the platform file names new images.
"""

import json
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest

from storage.store import open_store
from tests.cluster.rig import containers, kserve
from tests.cluster.rig.client import path_of
from tests.cluster.rig.cluster import Operator
from tests.cluster.rig.traefik import PUBLIC
from tests.released import upgrade
from tests.released.upgrade import API_KEY, AUTHORIZED, artifact_objects, report, within
from tests.support.traffic import traffic

pytestmark = pytest.mark.slow

IMAGE = "released:real"
_OF_A_SUBMISSION = {
    kserve.VERSION: ["InferenceService"],
    "batch/v1": ["Job"],
    "v1": ["Service", "Secret", "Pod"],
}
_OF_THE_PLATFORM = {"v1": ["ServiceAccount", "Secret"], "rbac.authorization.k8s.io/v1": ["Role", "RoleBinding"]}
_EXEC = "import os, sys; os.execv(sys.argv[1], sys.argv[1:])"


@pytest.fixture(scope="module")
def released_image(release):
    """The name of an image that holds the release."""
    start = containers.start

    def start_from_image(client, pod, container, *rest):
        if container["image"] == IMAGE:
            # -P, since containers start in this checkout.
            command = ["python", "-c", _EXEC, str(release.python), "-P", *container["command"][1:]]
            container = container | {"command": command}
        return start(client, pod, container, *rest)

    with mock.patch.object(containers, "start", start_from_image):
        yield IMAGE


@pytest.fixture(scope="module")
def settings(cluster, released_image):
    return cluster.settings() | {"image": released_image, "build_image": released_image}


@pytest.fixture(scope="module")
def admin(cluster, settings, tiny_hub, tmp_path_factory):
    with Operator(tmp_path_factory.mktemp("admin"), cluster, settings, tiny_hub, "admin") as admin:
        admin.give_pod_keys()
        yield admin


@pytest.fixture(scope="module")
def operator(cluster, settings, tiny_hub, tmp_path_factory):
    """Has only the role that the release's platform stack made."""
    with Operator(tmp_path_factory.mktemp("operator"), cluster, settings, tiny_hub) as operator:
        yield operator


@pytest.fixture(scope="module", autouse=True)
def released(release, cluster, admin, operator):
    """What the release made. Later commands are not given the API key: the stack must remember it."""
    with upgrade.before_the_upgrade(release, admin), upgrade.before_the_upgrade(release, operator):
        platform = admin.json("platform", "up")
        shared = objects(admin, _OF_THE_PLATFORM)
        operator.environment["SLIPWAY_API_KEY"] = API_KEY
        outputs = operator.json("up", submission(operator))
        del operator.environment["SLIPWAY_API_KEY"]
        (row,) = operator.json("ls")
    (pod,) = (pod for pod in cluster.kubelet.pods.values() if kserve.LABEL in pod.labels)
    assert psutil.Process(pod.process.pid).cmdline()[0] == str(release.python)
    return SimpleNamespace(
        platform=platform,
        shared=shared,
        outputs=outputs,
        row=row,
        declared=objects(operator),
        predictor=predictor(operator),
        stages=stages(operator),
        artifacts=artifact_objects(outputs, cluster.store),
    )


def submission(operator, **params):
    return operator.submission("acme/tiny", reward_repo="acme/reward", developer_uid="dev-1", generation_params=params)


def objects(user, kinds=_OF_A_SUBMISSION):
    """The uid and the content of each. Not every kind has a generation that counts its changes."""
    found = {}
    for version, names in kinds.items():
        for each in (each for kind in names for each in user.cluster.admin.items(version, kind, user.namespace)):
            metadata = each.pop("metadata")
            content = {key: value for key, value in each.items() if key != "status"}
            found[each["kind"], metadata["name"]] = (metadata["uid"], metadata.get("generation"), content)
    return found


def without(kind, found):
    return {key: value for key, value in found.items() if key[0] != kind}


def predictor(operator):
    (service,) = operator.cluster.services(operator.namespace)
    return service["metadata"]["uid"], service["spec"]["predictor"]


def stages(operator):
    return upgrade.stages(open_store(f"{operator.objects().uri}_history/", operator.cluster.store), "m_v1")


def assert_still_serving(operator, released, outputs):
    assert within(outputs, released.outputs) == released.outputs
    assert artifact_objects(outputs, operator.cluster.store) == released.artifacts
    assert operator.cluster.ask(outputs["url"], **AUTHORIZED).headers["X-Slipway-Revision"] == outputs["revision"]


def test_it_is_listed_as_the_release_listed_it(operator, released):
    (row,) = operator.json("ls")
    assert (row["status"], row["developer_uid"]) == ("deployed", "dev-1")
    upgrade.assert_listed_alike(row, released.row)
    upgrade.assert_listed_alike(operator.json("status", "m_v1"), released.row | released.outputs)


def test_its_logs_and_report_are_whole(operator, released):
    logs = operator.run("logs", "m_v1").stdout
    assert "built: " in logs and f"[predictor {released.outputs['revision']}" in logs
    page = report(operator, "m_v1")
    assert all(words in page for words in ("deployed", "acme/reward", "dev-1", "build model", "p90"))


def test_previews_find_nothing_to_change_but_the_roles_and_the_key(admin, operator):
    steps = sorted((step["op"], step["type"].rpartition(":")[2]) for step in admin.json("platform", "preview"))
    updated = [("update", kind) for kind in ("ClusterRole", "Role", "Role", "ServiceAccount", "StoreBucket")]
    assert steps == [*(("create", kind) for kind in ("ApiKey", "CompileKey", "Secret", "ServiceAccount")), *updated]
    upgrade.assert_previews_are_empty(operator, "m_v1", submission(operator))


@pytest.mark.parametrize("_which", ["first", "second"])
def test_up_changes_nothing(operator, released, _which):
    assert_still_serving(operator, released, operator.json("up", submission(operator)))
    assert objects(operator) == released.declared
    assert stages(operator) == released.stages


def test_a_change_of_replicas_and_limits_leaves_the_pods_and_their_template(operator, released):
    operator.platform(cluster={"replicas": {"max": 3}}, limits={"best_of": 32})
    outputs = operator.json("up", submission(operator))
    uid, before = released.predictor
    assert predictor(operator) == (uid, before | {"maxReplicas": 3})
    assert without("InferenceService", objects(operator)) == without("InferenceService", released.declared)
    assert_still_serving(operator, released, outputs)
    assert stages(operator) == [*released.stages, "replicas"]


def test_an_update_with_the_released_image_fails_and_leaves_it_serving(operator, released):
    assert "from an earlier release" in operator.json("up", submission(operator, temperature=0.5), code=2)["error"]
    assert predictor(operator)[0] == released.predictor[0] and operator.cluster.engines(operator.namespace) == []
    assert operator.cluster.ask(released.outputs["url"], **AUTHORIZED).ok


def test_new_images_move_it_to_an_engine_with_no_rebuild_and_no_request_lost(operator, released, cluster):
    operator.settings |= {"image": "serve:real", "build_image": "build:real"}
    operator.platform()
    with traffic(lambda: cluster.ask(released.outputs["url"], **AUTHORIZED)) as answers:
        result = operator.run("up", submission(operator, temperature=0.5), "--json")
    after = json.loads(result.stdout)
    assert set(answers) == {released.outputs["revision"], after["revision"]}
    assert (after["url"], after["model_commit"]) == (released.outputs["url"], released.outputs["model_commit"])
    assert len({line.partition(":")[0] for line in result.stderr.splitlines() if "from a sibling" in line}) == 2
    upgrade.assert_moved_unchanged(after, released.artifacts, cluster.store)
    assert predictor(operator)[0] != released.predictor[0]

    reply = cluster.ask(after["url"], **AUTHORIZED)
    assert reply.headers["X-Slipway-Revision"] == after["revision"] != released.outputs["revision"]
    assert cluster.ask(after["url"], Authorization=None).status_code == 401


def test_the_earlier_roles_deploy_two_replicas_and_refuse_what_is_new(operator, cluster):
    operator.platform(cluster={"replicas": {"min": 2}})
    assert "until `slipway platform up` has upgraded" in operator.run("up", submission(operator, temperature=0.5)).text
    assert operator.json("status", "m_v1")["replicas"] == {"ready": 2, "wanted": 2}
    assert "without disruption budgets" in operator.run("doctor").stdout
    operator.platform(route={"host": "{name}.test", "gateway": PUBLIC})
    assert "An earlier Slipway made this platform" in operator.run("up", submission(operator), code=1).text


def test_platform_up_only_adds_to_the_roles(admin, operator, released):
    pods = objects(operator, {"v1": ["Pod"]})
    assert within(admin.json("platform", "up"), released.platform) == released.platform
    kept = without("Role", released.shared)
    assert within(objects(admin, _OF_THE_PLATFORM), kept) == kept
    operator.platform(cluster={"replicas": {"min": 2}})
    operator.run("up", submission(operator, temperature=0.5))
    assert len(objects(operator, {"policy/v1": ["PodDisruptionBudget"]})) == 2
    assert objects(operator, {"v1": ["Pod"]}) == pods


def test_destroy_leaves_only_the_journal(admin, operator, cluster):
    operator.run("destroy", "m_v1")
    operator.assert_only_the_journal_is_left()
    assert operator.json("status", "m_v1")["status"] == "torndown"
    assert admin.json("platform", "destroy")["status"] == "torndown"
    assert cluster.admin.get(path_of("v1", "Namespace", name=admin.namespace)) is None
