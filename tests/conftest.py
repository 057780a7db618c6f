import os
import tempfile
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from quantize.introspection import client, worker
from storage.store import open_store
from tests.support.minio import running_minio

# No test, and no process that a test starts, may find the user's own cloud, cluster, Pulumi login or Slipway state.
_AMBIENT = ("AWS_", "PULUMI_", "KUBERNETES_", "SLIPWAY_HOME", "SLIPWAY_PLATFORM", "SLIPWAY_API_KEY", "HF_TOKEN")
for _name in [name for name in os.environ if name.startswith(_AMBIENT) and name != "AWS_CA_BUNDLE"]:
    del os.environ[_name]
# The tests start Python thousands of times, and each would compile Slipway anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
_NOWHERE = tempfile.TemporaryDirectory(prefix="slipway-tests-")
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    KUBECONFIG=os.devnull,
    HF_TOKEN_PATH=f"{_NOWHERE.name}/token",
    PULUMI_HOME=f"{_NOWHERE.name}/pulumi",
    PULUMI_SKIP_UPDATE_CHECK="true",
    PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION="true",
    SLIPWAY_HOME=f"{_NOWHERE.name}/home",
    HF_HUB_DISABLE_TELEMETRY="1",
)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks every test that uses Pulumi, a cluster, MinIO or an earlier release as heavy."""
    for item in items:
        if {"slipway", "cluster", "minio", "release", "second_release"} & set(item.fixturenames):
            item.add_marker(pytest.mark.heavy)


@pytest.fixture(scope="session", autouse=True)
def ask_in_a_child():
    """Runs queries to transformers in the tests' own process, which saves seconds each. Yields the real function."""
    real = client.run_in_worker
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(client, "run_in_worker", worker.answer)
        yield real


@pytest.fixture(scope="session")
def root():
    return Path(__file__).parent.parent


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """The `S3Access` of a real MinIO."""
    with running_minio(tmp_path_factory.mktemp("minio")) as access:
        yield access


@pytest.fixture
def bucket(minio):
    """The name of a new bucket in it."""
    name = f"test-{uuid.uuid4().hex[:12]}"
    open_store(f"s3://{name}", minio).ensure_bucket()
    return name
