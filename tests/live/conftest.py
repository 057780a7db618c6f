"""The live suite's user. `make test-live` names the cluster and the platform file; nothing ambient is ever taken."""

import os
import secrets
from pathlib import Path

import pytest
import requests
import yaml

from submission.reading import read_platform, read_submission
from targets.kubernetes.client.api import Api
from tests.support.slipway import CONVERSATION, Slipway


class LiveUser(Slipway):
    """An administrator with a namespace, a state and, unless the platform file says they exist, buckets of its own."""

    patience = 3600

    def __init__(self, folder, kubeconfig, platform_file, submission_file, lora):
        given = read_platform(platform_file).require_cluster().model_dump(mode="json", exclude_unset=True)
        self.namespace = self.name = f"slipway-live-{secrets.token_hex(3)}"
        (folder / "state").mkdir()
        self.settings = given | {
            "namespace": self.namespace,
            "backend": f"file://{folder}/state",
            "secrets_provider": None,
        }
        cluster = given.get("cluster", {}) | {"existing_namespace": False, "deployers": [], "viewers": []}
        # The API server's proxy strips the Authorization header, so without a host the endpoint has to be open.
        cluster["open_endpoints"] = [] if given.get("route", {}).get("host") else [f"{self.name}*"]
        cluster["replicas"] = cluster.get("replicas", {}) | {"min": 1, "max": None}
        cluster["strategy"] = "surge"
        self.lora, self.shares_buckets = lora, cluster.get("buckets", {}).get("existing")
        if not self.shares_buckets:
            cluster["buckets"] = cluster.get("buckets", {}) | {"force_destroy": True}
            self.settings |= {f"{role}_bucket": f"{self.namespace}-{role}" for role in ("models", "rewards")}
        self.settings["cluster"] = cluster
        self.spec = read_submission(submission_file).spec.model_dump(mode="json", exclude_unset=True)
        super().__init__(folder, KUBECONFIG=str(kubeconfig), PULUMI_CONFIG_PASSPHRASE="live")
        self.environment.pop("SLIPWAY_API_KEY", None)
        # Where the real plugins are, or are downloaded to.
        self.environment["PULUMI_HOME"] = os.environ.get("PULUMI_HOME", str(Path.home() / ".pulumi"))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("KUBECONFIG", str(kubeconfig))
            self.api = Api(self.namespace, cluster.get("context"))

    def platform(self, **sections):
        """Writes the platform file, with these keys added to its sections. A list replaces the file's own."""
        changed = {
            name: self.settings.get(name, {}) | keys if isinstance(keys, dict) else keys
            for name, keys in sections.items()
        }
        self.platform_file.write_text(yaml.safe_dump(self.settings | changed))
        self.environment["SLIPWAY_PLATFORM"] = str(self.platform_file)

    def up(self, code=0, suffix="", fields=(), **params):
        file = self.folder / "submission.yaml"
        params = self.spec.get("generation_params", {}) | params
        own = {"submission_id": self.name + suffix, "generation_params": params}
        file.write_text(yaml.safe_dump(self.spec | dict(fields) | own))
        return self.json("up", file, code=code)

    @property
    def is_published(self):
        return bool(self.settings.get("route", {}).get("host"))

    def ask(self, url):
        return self.post(url, {"instances": [CONVERSATION]})

    def post(self, url, body):
        """By its host, or without one through the API server, which also picks a ready pod for each request."""
        if self.is_published:
            return requests.post(url, json=body, headers={"Authorization": f"Bearer {self.key}"}, timeout=300)
        _, _, host, path = url.split("/", 3)
        return self.call("POST", f"{self.api.path('Service', host.partition('.')[0])}:80/proxy/{path}", body)

    def call(self, method, path, body):
        """Once: the product's client would try again, and hide a refusal."""
        config = self.api.configuration
        tls = {
            "verify": config.ssl_ca_cert or config.verify_ssl,
            "cert": config.cert_file and (config.cert_file, config.key_file),
        }
        return requests.request(method, config.host + path, json=body, headers=self.api.headers(), timeout=300, **tls)


@pytest.fixture(scope="session")
def user(tmp_path_factory):
    named = [os.environ.get(f"SLIPWAY_LIVE_{name}") for name in ("KUBECONFIG", "PLATFORM", "SUBMISSION")]
    if not all(named):
        pytest.fail("Run it with `make test-live KUBECONFIG=FILE PLATFORM=FILE`.", pytrace=False)
    files = (Path(each).expanduser().resolve() for each in named)
    made = LiveUser(tmp_path_factory.mktemp("live"), *files, os.environ.get("SLIPWAY_LIVE_LORA"))
    print(f"It works in the namespace {made.namespace}, with the platform file {made.platform_file}.")
    yield made
    made.run(
        "destroy",
        *(made.name + suffix for suffix in ("-channel", "", "-variant", "-lora", "-entrant")),
        "--if-exists",
        code=None,
    )
    made.run("platform", "destroy")
