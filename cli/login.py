"""Which backend the command uses, and the environment in which Pulumi runs."""

import os
import sys
from dataclasses import dataclass

from submission.errors import RefusedError
from submission.platform import Platform
from targets.backend import current_backend, fingerprint
from targets.local.home import Home

_PASSPHRASE = ("PULUMI_CONFIG_PASSPHRASE", "PULUMI_CONFIG_PASSPHRASE_FILE")


@dataclass(frozen=True)
class Login:
    url: str
    secrets_provider: str | None
    environment: dict[str, str]

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.url)


def home_backend(home: Home) -> str:
    return f"file://{home.state}"


def log_in(platform: Platform, home: Home) -> Login:
    """The platform file's backend, else the user's own login, else (on the local target only) a folder in the home."""
    url = platform.backend or current_backend() or home_backend(home)
    environment = {
        "PULUMI_BACKEND_URL": url,
        "PULUMI_PYTHON_CMD": sys.executable,
        "PULUMI_SKIP_UPDATE_CHECK": "true",
        "SLIPWAY_HOME": str(home.root),
    }
    if platform.target == "kubernetes":
        _require_chosen_state(platform, home, url)
        return Login(url, platform.secrets_provider, environment)
    environment["PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION"] = "true"
    if url == home_backend(home):
        home.make(home.state)
        environment["PULUMI_DIY_BACKEND_DISABLE_CHECKPOINT_BACKUPS"] = "true"
    if not any(name in os.environ for name in _PASSPHRASE):
        environment["PULUMI_CONFIG_PASSPHRASE_FILE"] = str(home.secret("passphrase"))
    return Login(url, platform.secrets_provider, environment)


def _require_chosen_state(platform: Platform, home: Home, url: str) -> None:
    if url == home_backend(home) and not platform.backend:
        raise RefusedError(
            "A cluster's state needs a backend that your team shares. "
            "Set `backend` in the platform file (such as s3://bucket/state), or run `pulumi login`."
        )
    passphrase_file = os.environ.get(_PASSPHRASE[1])
    has_passphrase = _PASSPHRASE[0] in os.environ or (
        passphrase_file and not passphrase_file.startswith(f"{home.root}/secrets/")
    )
    is_service = url.startswith(("https://", "http://"))
    if (
        not has_passphrase
        and (platform.secrets_provider or ("default" if is_service else "passphrase")) == "passphrase"
    ):
        raise RefusedError(
            "A cluster's state needs a secrets provider that your team shares. "
            f"Set `secrets_provider` in the platform file (such as awskms://alias/slipway), or {_PASSPHRASE[0]}."
        )
