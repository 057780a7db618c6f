"""Checkpoints are read as files where that can be done. The real Pulumi's own answers are the reference."""

import json

import pytest

from fleet.automation.backend import Backend
from fleet.automation.login import Login
from fleet.automation.pulumi_cli import open_pulumi_cli
from submission.errors import SlipwayError

pytestmark = pytest.mark.heavy

THEIRS = "organization/theirs/dev"


def deployment(project, stack):
    urn = f"urn:pulumi:{stack}::{project}::pulumi:pulumi:Stack::{project}-{stack}"
    return {"resources": [{"urn": urn, "custom": False, "type": "pulumi:pulumi:Stack", "outputs": {"of": stack}}]}


def fill(url, **variables):
    login = Login(url, None, {"PULUMI_BACKEND_URL": url, "PULUMI_CONFIG_PASSPHRASE": "p", **variables})
    with open_pulumi_cli(login.environment) as engine:
        engine.run("stack", "init", "empty_v1")
        for project, stack in (("slipway", "m_v1"), ("theirs", "dev")):
            (engine.folder / "Pulumi.yaml").write_text(f"name: {project}\nruntime: python\n")
            (engine.folder / "state.json").write_text(
                json.dumps({"version": 3, "deployment": deployment(project, stack)})
            )
            engine.run("stack", "init", stack)
            engine.run("stack", "import", "--file", "state.json")
    return login


def read(backend):
    states = backend.states([*backend.stacks(all_projects=True), "absent_v1"])
    return sorted(backend.stacks()), {stack: state.outputs for stack, state in states.items()}


EXPECTED = (["empty_v1", "m_v1"], {"empty_v1": {}, "m_v1": {"of": "m_v1"}, THEIRS: {"of": "dev"}})


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_files_say_what_pulumi_says(kind, tmp_path, request, monkeypatch):
    url = f"file://{tmp_path}"
    if kind == "s3":
        minio, bucket = request.getfixturevalue("minio"), request.getfixturevalue("bucket")
        url = (
            f"s3://{bucket}/state?endpoint={minio.endpoint[7:]}&disableSSL=true&s3ForcePathStyle=true&region=us-east-1"
        )
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", minio.access_key)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", minio.secret_key)
    assert read(Backend(url, pytest.fail)) == ([], {})
    login = fill(url)
    assert read(Backend(url, pytest.fail)) == read(Backend("any://other", lambda: login)) == EXPECTED


def test_compressed_checkpoints_are_left_to_pulumi(tmp_path):
    login = fill(f"file://{tmp_path}", PULUMI_DIY_BACKEND_GZIP="true")
    assert (tmp_path / ".pulumi/stacks/slipway/m_v1.json.gz").exists()
    assert read(Backend(login.url, lambda: login)) == EXPECTED


def test_a_damaged_checkpoint_spoils_no_other(tmp_path):
    login = fill(f"file://{tmp_path}")
    (tmp_path / ".pulumi/stacks/slipway/empty_v1.json").write_text("{]")
    states = Backend(login.url, lambda: login).states(["empty_v1", "m_v1"])
    assert isinstance(states["empty_v1"], SlipwayError) and "empty_v1 cannot be read" in str(states["empty_v1"])
    assert states["m_v1"].outputs == {"of": "m_v1"}
