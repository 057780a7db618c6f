import json

import pytest

from fleet.automation.login import log_in
from stack_state.backends import backend_fingerprint
from stack_state.home import Home
from submission.errors import RefusedError
from submission.platform import Platform

CLUSTER = {"target": "kubernetes", "namespace": "n", "image": "i", "models_bucket": "aaa", "rewards_bucket": "bbb"}


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path / "home")


def test_the_platform_file_comes_before_a_login_and_a_login_before_the_home(home, tmp_path, monkeypatch):
    assert log_in(Platform(), home).url == f"file://{home.state}"
    (tmp_path / "credentials.json").write_text(json.dumps({"current": "s3://mine"}))
    monkeypatch.setenv("PULUMI_HOME", str(tmp_path))
    assert log_in(Platform(), home).url == "s3://mine"
    assert log_in(Platform(backend="s3://team"), home).url == "s3://team"


def test_a_cluster_gets_neither_state_nor_passphrase_from_a_laptop(home, monkeypatch):
    for name, value in log_in(Platform(), home).environment.items():
        monkeypatch.setenv(name, value)  # as after `eval "$(slipway env)"`
    with pytest.raises(RefusedError, match="needs a backend"):
        log_in(Platform(**CLUSTER), home)
    with pytest.raises(RefusedError, match="needs a secrets provider"):
        log_in(Platform(**CLUSTER, backend="s3://team"), home)
    assert log_in(Platform(**CLUSTER, backend="s3://team", secrets_provider="awskms://k"), home).url == "s3://team"


def test_a_backend_is_the_same_whatever_its_connection_options():
    assert (
        backend_fingerprint("s3://team/state/?region=eu-west-1")
        == backend_fingerprint("s3://team/state")
        != backend_fingerprint("s3://team")
    )
