"""Chooses the Pulumi backend, and builds the environment in which Pulumi runs."""

import json
import sys
from contextlib import suppress
from dataclasses import dataclass

from components.pulumi_errors import NoCredentialsError
from fleet.automation.pulumi_cli import open_pulumi_cli
from stack_state.backends import current_backend
from stack_state.home import Home
from submission.platform import Platform
from targets.hosts import host_for


@dataclass(frozen=True)
class Login:
    url: str
    secrets_provider: str | None
    environment: dict[str, str]


def backend_url(platform: Platform, home: Home) -> str:
    """Returns the platform file's backend, else the user's own login, else the target's default."""
    url = platform.backend or current_backend()
    is_chosen = platform.backend or url != home.backend
    return url if url and is_chosen else host_for(platform).updates.default_backend(home)


def log_in(platform: Platform, home: Home) -> Login:
    url = backend_url(platform, home)
    environment = {
        "PULUMI_BACKEND_URL": url,
        "PULUMI_PYTHON_CMD": sys.executable,
        "PULUMI_SKIP_UPDATE_CHECK": "true",
        "SLIPWAY_HOME": str(home.root),
        **host_for(platform).updates.pulumi_environment(platform, home, url),
    }
    return Login(url, platform.secrets_provider, environment)


def default_organization(login: Login) -> str | None:
    """Returns the organization in which Pulumi Cloud puts a stack with a bare name, or None without credentials."""
    with open_pulumi_cli(login.environment) as pulumi_cli, suppress(NoCredentialsError):
        chosen = pulumi_cli.run("org", "get-default").strip()
        # With no default organization, Pulumi prints a sentence, and uses the user's name.
        return chosen if len(chosen.split()) == 1 else str(json.loads(pulumi_cli.run("whoami", "--json"))["user"])
    return None
