import runpy
import shutil
import socket
from pathlib import Path

import pytest

from tests.cluster.rig.bench import Bench
from tests.cluster.rig.cluster import description, running_cluster
from tests.support.checkpoints import tiny_checkpoint, tiny_classifier
from tests.support.hub import running_hub


def pytest_terminal_summary(terminalreporter):
    if any("tests/cluster/" in getattr(report, "nodeid", "") for report in terminalreporter.stats.get("passed", [])):
        terminalreporter.write_line(description())


@pytest.fixture(scope="package")
def cluster(tmp_path_factory, minio):
    with running_cluster(tmp_path_factory.mktemp("cluster"), minio) as running:
        yield running


@pytest.fixture(scope="package")
def tiny_hub(tmp_path_factory):
    """A stand-in Hub with `acme/tiny`, `acme/gated` and `acme/reward`."""
    folder = tmp_path_factory.mktemp("checkpoints")
    with running_hub() as hub:
        hub.model_folder = tiny_checkpoint(folder / "model")
        hub.publish("acme/tiny", hub.model_folder)
        gated = shutil.copytree(hub.model_folder, folder / "gated")
        (gated / "merges.txt").touch()  # KServe's downloader skips what is empty
        hub.publish("acme/gated", gated, gated=True)
        hub.publish("acme/reward", tiny_classifier(folder / "reward"))
        yield hub


@pytest.fixture
def bench(cluster, tmp_path, monkeypatch):
    """Makes a `Bench`. This process has the kubeconfig of a deployer, and the store's keys."""
    monkeypatch.setenv("KUBECONFIG", str(cluster.plane.kubeconfig(tmp_path / "kubeconfig", "deployer")))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", cluster.store.access_key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", cluster.store.secret_key)
    made = []

    def make(**settings):
        made.append(Bench(cluster, **settings))
        return made[-1]

    yield make
    for each in made:
        each.clear()


@pytest.fixture
def resolve(cluster, monkeypatch):
    """Installs the stand-in DNS in this process. It knows the suffixes that it is given, and no cluster name else."""
    monkeypatch.setattr(socket, "getaddrinfo", socket.getaddrinfo)
    runpy.run_path(str(Path(__file__).parent / "rig" / "dns" / "sitecustomize.py"))
    monkeypatch.setenv("STAND_IN_PROXY", str(cluster.network.proxy_port))
    monkeypatch.setenv("STAND_IN_DOMAINS", ".test")
    monkeypatch.setenv("no_proxy", "*")
    return lambda suffixes: monkeypatch.setenv("STAND_IN_DOMAINS", suffixes)
