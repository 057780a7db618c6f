"""Whose a stack's S3 name is. Two ids, or two backends, can arrive at one name; a marker gives it to the first."""

import re

from pydantic import BaseModel, ValidationError

from storage.manifest import remove_artifact
from storage.store import Store
from submission.errors import RefusedError
from submission.plan import stack_prefix
from submission.spec import Role
from targets.site import Site

MARKER = "slipway-owner.json"
ROLES: tuple[Role, ...] = ("model", "reward")
_ARTIFACT_FOLDER = re.compile(r"[0-9a-f]{24}")


class Owner(BaseModel):
    submission_id: str
    backend: str


def owner_of(store: Store) -> Owner | None:
    try:
        return Owner.model_validate_json(store.get(MARKER) or b"")
    except ValidationError:
        return None


def claim(site: Site, role: Role) -> None:
    """Makes the stack's prefix its own, or refuses. Nothing is ever deleted under a prefix that was refused."""
    store, me = _stack_store(site, role), _as_owner(site)
    if owner_of(store) is None:
        stranger = next((entry for entry in store.entries() if entry.key != MARKER), None)
        if stranger:
            raise RefusedError(
                f"{store.uri} holds objects that Slipway did not make, such as {stranger.key}. "
                "Move them, or choose another submission_id."
            )
        store.put_new(MARKER, me.model_dump_json().encode())
    if (owner := owner_of(store)) != me:
        name = owner.submission_id if owner else "an unknown stack"
        where = " of another Pulumi backend" if owner and owner.backend != me.backend else ""
        raise RefusedError(
            f"{store.uri} belongs to {name}{where}. Choose another submission_id, or destroy that first."
        )


def release(site: Site, role: Role) -> None:
    """Removes the stack's artifacts and then its marker, if the prefix is its own."""
    store = _stack_store(site, role)
    if owner_of(store) == _as_owner(site):
        for folder in filter(_ARTIFACT_FOLDER.fullmatch, store.folders()):
            clear_artifact(site, role, folder)
        store.delete([MARKER])


def clear_artifact(site: Site, role: Role, digest: str) -> None:
    remove_artifact(site.store(site.bucket(role), f"{stack_prefix(site.submission_id, role)}{digest}/"))


def _stack_store(site: Site, role: Role) -> Store:
    return site.store(site.bucket(role), stack_prefix(site.submission_id, role))


def _as_owner(site: Site) -> Owner:
    return Owner(submission_id=site.submission_id, backend=site.backend)
