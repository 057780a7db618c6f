"""Which backend the command uses, and the environment in which Pulumi runs."""

import json
import sys
from contextlib import suppress
from dataclasses import dataclass

from components.prose import NoCredentialsError
from fleet.engine import open_engine
from submission.platform import Platform
from targets.backend import current_backend, fingerprint
from targets.home import Home
from targets.hosts import host_of


@dataclass(frozen=True)
class Login:
    url: str
    secrets_provider: str | None
    environment: dict[str, str]

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.url)


def backend_url(platform: Platform, home: Home) -> str:
    """The platform file's backend, else the user's own login, else the host's default."""
    url = platform.backend or current_backend()
    return url if url and (platform.backend or url != home.backend) else host_of(platform).default_backend(home)


def log_in(platform: Platform, home: Home) -> Login:
    url = backend_url(platform, home)
    environment = {
        "PULUMI_BACKEND_URL": url,
        "PULUMI_PYTHON_CMD": sys.executable,
        "PULUMI_SKIP_UPDATE_CHECK": "true",
        "SLIPWAY_HOME": str(home.root),
    }
    return Login(url, platform.secrets_provider, environment | host_of(platform).log_in(platform, home, url))


def default_organization(login: Login) -> str | None:
    """The organization in which Pulumi Cloud would put a stack with a bare name. Without credentials there is none."""
    with open_engine(login.environment) as engine, suppress(NoCredentialsError):
        chosen = engine.run("org", "get-default").strip()
        # Pulumi answers with a sentence where none is set.
        return chosen if len(chosen.split()) == 1 else str(json.loads(engine.run("whoami", "--json"))["user"])
    return None
