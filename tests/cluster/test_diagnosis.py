"""States that real kubelets and controllers write, and that the stand-ins do not play."""

import pytest

from targets.kubernetes.rollout.diagnosis import diagnose_endpoint, diagnose_job

CREATED = "2026-01-01T00:00:10Z"
METADATA = {"name": "m", "uid": "u", "creationTimestamp": CREATED}
READY = {"conditions": [{"type": "Ready", "status": "True"}]}


def service(status=None, replicas=1):
    return {
        "metadata": METADATA,
        "spec": {"predictor": {"minReplicas": replicas}},
        **({"status": status} if status else {}),
    }


def pod(status=None, **container):
    statuses = [{"name": "kserve-container", "image": "i", "restartCount": 0, **container}] if container else []
    spec = {"containers": [{"name": "kserve-container"}]}
    return {"metadata": METADATA, "spec": spec, "status": {"containerStatuses": statuses, **(status or {})}}


def event(reason, message, name="m", time=CREATED):
    return {"reason": reason, "message": message, "involvedObject": {"name": name, "uid": "u"}, "lastTimestamp": time}


def waiting(reason, message=""):
    return {"waiting": {"reason": reason, "message": message}}


ENDED = {"terminated": {"exitCode": 1, "reason": "Error"}}
KILLED = {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}
DENIED = "violates PodSecurity"


@pytest.mark.parametrize(
    ("found", "pods", "events", "state", "text"),
    [
        (service({"conditions": None}), [], [], "waiting", "0 of 1 pods"),
        (service(), [{"metadata": METADATA}], [], "waiting", "the pod is starting"),
        (service(), [pod()], [event("Pulling", "Pulling image")], "waiting", "starting: Pulling image"),
        (service(READY), [pod()], [], "waiting", "starting"),
        (service(READY, replicas=2), [pod(READY)], [], "waiting", "1 of 2 pods"),
        (service(READY, replicas=0), [], [], "done", ""),
        (service(READY), [pod(READY), pod(state=KILLED)], [], "done", ""),
        (service(), [pod(state=waiting("ErrImagePull", "429 toomanyrequests"))], [], "waiting", "starting"),
        (service(), [pod(state=waiting("ImagePullBackOff", "Back-off pulling"))], [], "failed", "cannot be pulled"),
        (service(), [pod(state=ENDED)], [], "waiting", ""),
        (service(), [pod(state={"running": {}}, lastState=ENDED, restartCount=1)], [], "waiting", "running"),
        (service(), [pod(state={"running": {}}, lastState=KILLED, restartCount=1)], [], "failed", "out of memory"),
        (service(), [pod(state={"running": {}}, lastState=ENDED, restartCount=2)], [], "failed", "keeps crashing"),
        (service(), [pod({"phase": "Failed", "reason": "Evicted", "message": "no disk"})], [], "failed", "no disk"),
        (service({"modelStatus": {"transitionStatus": "InvalidSpec"}}), [], [], "failed", "KServe rejected"),
        (service(), [], [event("ServerlessModeRejected", "")], "failed", "finds no Knative"),
        (service(READY), [], [event("FailedCreate", DENIED, "m-predictor-1")], "failed", DENIED),
        (service(READY), [], [event("FailedCreate", DENIED, "m2-predictor-1")], "waiting", "0 of 1"),
        (service(READY), [], [event("FailedCreate", DENIED, time="2026-01-01T00:00:09Z")], "waiting", "0 of 1"),
    ],
)
def test_an_endpoint(found, pods, events, state, text):
    finding = diagnose_endpoint(found, pods, events)
    assert finding.state == state and text in finding.text


def test_a_build_whose_node_was_drained_is_waited_for():
    evicted = pod({"phase": "Failed", "reason": "Terminated", "message": "the node is shutting down"})
    finding = diagnose_job({"metadata": METADATA, "spec": {}}, [evicted], [])
    assert finding.state == "waiting" and "may try again" in finding.text
