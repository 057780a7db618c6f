"""Where one stack lives. Every provider is given this, and it is all that `destroy` has to go by.

Its place is its identity, and never changes. The region, the context and `reach` only say how to get there.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from storage.journal import HISTORY_PREFIX, Journal
from storage.store import S3Access, open_store
from submission.base_model import Model
from submission.errors import RefusedError
from submission.names import PLATFORM_STACK
from submission.platform import Platform, S3Settings, Target
from submission.spec import Role
from targets.home import Home

if TYPE_CHECKING:
    from storage.s3 import S3Store


class Site(Model):
    submission_id: str
    target: Target
    # What marks the stack's things as its own: see `targets.backend.mark`.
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

    @classmethod
    def shared(cls, platform: Platform, backend: str = "") -> "Site":
        """For what all of a platform's stacks share: its buckets and its journal."""
        return cls.of(platform, PLATFORM_STACK, backend)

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

    @property
    def buckets(self) -> list[str]:
        return list(dict.fromkeys([self.models_bucket, self.rewards_bucket]))

    def missing_buckets(self) -> list[str]:
        return [name for name in self.buckets if not self.store(name).bucket_exists()]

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

    def store(self, bucket: str, prefix: str = "") -> "S3Store":
        from storage.s3 import S3Store  # boto3 takes a fifth of a second to import

        return S3Store(f"s3://{bucket}/{prefix}", self.access())

    def journal(self) -> Journal:
        if self.target == "local":
            return Journal(open_store(str(self.local_home.journal)), self.backend)
        return Journal(self.store(self.models_bucket, HISTORY_PREFIX), self.backend)

    def of_another(self, submission_id: str, backend: str) -> "Site":
        """Another stack in the same place."""
        return self.model_copy(update={"submission_id": submission_id, "backend": backend})

    def shares_a_place_with(self, other: "Site") -> bool:
        """What is not known is no difference."""
        pairs = ((getattr(self, key), getattr(other, key)) for key in ("target", "home", "cluster", "namespace"))
        return all(own == theirs or not (own and theirs) for own, theirs in pairs)

    def is_reached_as(self, other: "Site") -> bool:
        return (self.s3, self.context, self.reach) == (other.s3, other.context, other.reach)

    def must_stay_at(self, old: "Site") -> None:
        """Refuses a difference from `old` that would strand what the stack has made. What is not known is no move."""
        before, after = old._place(), self._place()
        keys = [key for key in before if before[key] and after[key] and before[key] != after[key]]
        moves = [f"{key} was {before[key]} and is now {after[key]}" for key in keys[: 1 if "target" in keys else None]]
        if moves:
            raise RefusedError(
                f"{old.submission_id} cannot move: {'; '.join(moves)}. "
                "Use the settings that it was deployed with, or destroy it first."
            )

    def _place(self) -> dict[str, str | None]:
        keys = ("target", "submission_id", "backend", "cluster", "namespace", "home", "models_bucket", "rewards_bucket")
        store = "the built-in server" if self.has_own_s3_server else (self.s3 and self.s3.endpoint) or "AWS"
        return {key: getattr(self, key) for key in keys} | {"s3": store.rstrip("/")}
