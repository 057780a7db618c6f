"""Where one stack lives. Every provider is given this, and it is all that `destroy` has to go by."""

from pathlib import Path

from storage.journal import HISTORY_PREFIX, Journal
from storage.store import S3Access, Store, open_store
from submission.errors import RefusedError
from submission.model import Model
from submission.platform import Platform, S3Settings, Target
from submission.spec import Role
from targets.local.home import Home


class Site(Model):
    submission_id: str
    target: Target
    # The fingerprint of the Pulumi backend that holds the stack.
    backend: str
    models_bucket: str
    rewards_bucket: str
    s3: S3Settings | None = None
    # The local target only: a cluster's state holds no path.
    home: str | None = None
    # A cluster only.
    namespace: str | None = None
    cluster: str | None = None
    context: str | None = None
    reach: str | None = None

    @classmethod
    def of(cls, platform: Platform, submission_id: str, backend: str, cluster: str | None = None) -> "Site":
        local = platform.target == "local"
        return cls(
            submission_id=submission_id,
            target=platform.target,
            backend=backend,
            models_bucket=platform.models_bucket,
            rewards_bucket=platform.rewards_bucket,
            s3=platform.s3,
            home=str(Home.default().root) if local else None,
            namespace=None if local else platform.namespace,
            cluster=cluster,
            context=None if local else platform.cluster.context,
            reach=None if local else platform.cluster.reach,
        )

    @property
    def local_home(self) -> Home:
        """The stack's home; for a stack on a cluster, that of whoever is working on it."""
        return Home(Path(self.home)) if self.home else Home.default()

    @property
    def folder(self) -> Path:
        """On the local target, holds everything of the stack's that is not in S3."""
        return self.local_home.stacks / f"{self.submission_id}.{self.backend}"

    @property
    def has_own_s3_server(self) -> bool:
        return self.target == "local" and self.s3 is None

    def bucket(self, role: Role) -> str:
        return self.rewards_bucket if role == "reward" else self.models_bucket

    def access(self) -> S3Access:
        """Starts the local S3 server, if that is the store and it is not running."""
        if self.has_own_s3_server:
            from targets.local.s3_server import S3Server

            return S3Server(self.local_home).ensure()
        return S3Access(self.s3.endpoint, self.s3.region) if self.s3 else S3Access()

    def child_environment(self) -> dict[str, str]:
        """Lets a local child process reach the store."""
        environment = self.access().environment()
        if self.has_own_s3_server:  # the user's own AWS session must not be mixed with its keys
            environment |= {"AWS_SESSION_TOKEN": "", "AWS_EC2_METADATA_DISABLED": "true"}
        return environment

    def store(self, bucket: str, prefix: str = "") -> Store:
        return open_store(f"s3://{bucket}/{prefix}", self.access())

    def journal(self) -> Journal:
        if self.target == "local":
            return Journal(open_store(str(self.local_home.journal)))
        return Journal(self.store(self.models_bucket, HISTORY_PREFIX))

    def must_stay_at(self, old: "Site") -> None:
        """Refuses a difference from `old` that would strand what the stack has made."""
        fixed = ("target", "cluster", "namespace", "home", "models_bucket", "rewards_bucket")
        pairs = {key: (getattr(old, key), getattr(self, key)) for key in fixed}
        if old.target != self.target:
            pairs = {"target": pairs["target"]}
        else:
            pairs["s3"] = (old._store_name(), self._store_name())
        if moves := [
            f"{key} was {before} and is now {after}" for key, (before, after) in pairs.items() if before != after
        ]:
            raise RefusedError(
                f"{self.submission_id} cannot move: {'; '.join(moves)}. "
                "Use the settings that it was deployed with, or destroy it first."
            )

    def _store_name(self) -> str:
        return "the built-in server" if self.has_own_s3_server else (self.s3 and self.s3.endpoint) or "AWS"
