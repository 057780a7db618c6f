"""Shared artifacts: each is stored once under its build digest, and built by whichever stack locks it first."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from stack_state.site import Site
from storage.manifest import remove_artifact
from submission.disk import mentions_no_space
from submission.errors import SlipwayError
from submission.plan import SHARED_PREFIX
from submission.spec import Role
from targets.buckets import open_bucket
from targets.builds import artifact_fingerprint
from targets.leases.lease import Lease
from targets.leases.ledger import Holder, Ledger, Resources
from targets.reporter import Reporter

if TYPE_CHECKING:
    from storage.s3 import S3Store

_KEY_PREFIX = "artifact/"


@dataclass(frozen=True)
class SharedArtifact:
    """One stack's view of a shared artifact."""

    site: Site
    role: Role
    digest: str

    @property
    def lease(self) -> Lease:
        return Lease(Ledger.at(self.site, self.role), _KEY_PREFIX + self.digest, Holder.of(self.site))

    @property
    def store(self) -> "S3Store":
        return open_bucket(self.site, self.site.bucket(self.role), f"{SHARED_PREFIX}{self.digest}/")

    def is_intact(self) -> bool:
        """Returns whether the stack holds the artifact, and its objects are still those that were built."""
        resource = self.lease.held_resource()
        return bool(resource and resource.fingerprint and resource.fingerprint == artifact_fingerprint(self.store))

    def ensure_built(self, build: Callable[[Reporter], None], reporter: Reporter) -> bool:
        """Calls `build` unless the artifact is intact, or becomes so meanwhile. Returns whether it called it."""
        if self.is_intact():
            return False
        with self.lease.exclusive(reporter, "waiting for another stack that is building the same artifact") as fenced:
            if self.is_intact():
                return False
            build(fenced)
            fingerprint = artifact_fingerprint(self.store)
            self.lease.change(lambda resource: setattr(resource, "fingerprint", fingerprint))
        return True

    def release(self, reporter: Reporter) -> None:
        """Gives the lease up. The last holder removes the artifact, even if the store is too full to record that."""
        release = partial(self.lease.release, lambda _: remove_artifact(self.store), reporter)
        try:
            release()
        except SlipwayError as error:
            resource = self.lease.held_resource() if mentions_no_space(str(error)) else None
            if not (resource and resource.stack_keys == {self.lease.holder.key}):
                raise
            # No lock is needed, since no other stack can write a lease until this deletion has made room.
            remove_artifact(self.store)
            release()


def artifacts_at(site: Site, role: Role) -> Resources:
    """Returns the shared artifacts in a role's bucket, by digest."""
    resources = Ledger.at(site, role).read()
    return {key.removeprefix(_KEY_PREFIX): each for key, each in resources.items() if key.startswith(_KEY_PREFIX)}


def built_digests(site: Site, role: Role) -> set[str]:
    return {digest for digest, each in artifacts_at(site, role).items() if each.holders and each.fingerprint}
