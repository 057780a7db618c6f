"""The identity and location of one stack. Every provider is given it, and `destroy` has nothing else to go by."""

from pathlib import Path

from stack_state.home import Home
from storage.store import S3Access
from submission.base_model import FrozenModel
from submission.errors import RefusedError
from submission.names import PLATFORM_STACK
from submission.platform import Platform, S3Settings, Target
from submission.spec import Role

# On a cluster, the journal lies under this prefix of the models bucket.
HISTORY_PREFIX = "_history/"
# The engines' records of their use lie in this folder of the journal.
USAGE_FOLDER = "_usage/"
USAGE_PREFIX = HISTORY_PREFIX + USAGE_FOLDER


class Site(FrozenModel):
    """Where a stack lives, which never changes. Only how to connect may change: the S3 region, `context`, `reach`."""

    submission_id: str
    target: Target
    # The stored name of `owner_id`.
    backend: str
    models_bucket: str
    rewards_bucket: str
    s3: S3Settings | None = None
    # SLIPWAY_HOME. It is set only on the local target, so that a cluster's state holds no path.
    home: str | None = None
    # Set only on a cluster. `cluster` is its identity; `context` and `reach` are the platform's `cluster` settings.
    namespace: str | None = None
    cluster: str | None = None
    context: str | None = None
    reach: str | None = None

    @classmethod
    def for_stack(cls, platform: Platform, submission_id: str, owner_id: str, cluster: str | None = None) -> "Site":
        local = platform.target == "local"
        return cls(
            submission_id=submission_id,
            target=platform.target,
            backend=owner_id,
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
    def for_platform(cls, platform: Platform) -> "Site":
        """Returns the site of what all stacks share: the buckets and the journal."""
        return cls.for_stack(platform, PLATFORM_STACK, "")

    @property
    def owner_id(self) -> str:
        """The label on everything that the stack creates; see `stack_state.backends.make_owner_id`."""
        return self.backend

    @property
    def local_home(self) -> Home:
        """The stack's home or, for a stack on a cluster, the current user's."""
        return Home(Path(self.home)) if self.home else Home.default()

    @property
    def folder(self) -> Path:
        """The folder that holds everything of a local stack that is not in S3."""
        return self.local_home.stacks / f"{self.submission_id}.{self.owner_id}"

    @property
    def uses_builtin_s3(self) -> bool:
        return self.target == "local" and self.s3 is None

    @property
    def external_s3(self) -> S3Access:
        """How to reach the S3 store. It does not apply if `uses_builtin_s3`."""
        return S3Access(self.s3.endpoint, self.s3.region) if self.s3 else S3Access()

    @property
    def journal_uri(self) -> str:
        return str(self.local_home.journal) if self.target == "local" else f"s3://{self.models_bucket}/{HISTORY_PREFIX}"

    @property
    def buckets(self) -> list[str]:
        return list(dict.fromkeys([self.models_bucket, self.rewards_bucket]))

    def bucket(self, role: Role) -> str:
        return self.rewards_bucket if role == "reward" else self.models_bucket

    def with_stack(self, submission_id: str, owner_id: str) -> "Site":
        """Returns the site of another stack in the same location."""
        return self.model_copy(update={"submission_id": submission_id, "backend": owner_id})

    def is_colocated_with(self, other: "Site") -> bool:
        """Compares the target, home, cluster and namespace. A value that either site lacks matches any."""
        pairs = ((getattr(self, key), getattr(other, key)) for key in ("target", "home", "cluster", "namespace"))
        return all(first == second or not (first and second) for first, second in pairs)

    def has_same_connection(self, other: "Site") -> bool:
        return (self.s3, self.context, self.reach) == (other.s3, other.context, other.reach)

    def require_same_location(self, old: "Site") -> None:
        """Refuses a move, which would strand the stack's resources. A value that either site lacks matches any."""
        before, after = old._location(), self._location()
        keys = [key for key in before if before[key] and after[key] and before[key] != after[key]]
        moves = [f"{key} was {before[key]} and is now {after[key]}" for key in keys[: 1 if "target" in keys else None]]
        if moves:
            raise RefusedError(
                f"{old.submission_id} cannot move: {'; '.join(moves)}. "
                "Use the settings that it was deployed with, or destroy it first."
            )

    def _location(self) -> dict[str, str | None]:
        keys = ("target", "submission_id", "backend", "cluster", "namespace", "home", "models_bucket", "rewards_bucket")
        store = "the built-in server" if self.uses_builtin_s3 else (self.s3 and self.s3.endpoint) or "AWS"
        return {key: getattr(self, key) for key in keys} | {"s3": store.rstrip("/")}
