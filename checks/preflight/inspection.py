"""Finds a source's commit, and learns the facts of that commit once.

Every preview comes through here, so what only a first inspection needs is imported there.
"""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from storage.folder import FolderStore
from storage.source import open_source, read_range
from submission.errors import SlipwayError
from submission.facts import ModelFacts
from submission.model import Model
from submission.plan import ARTIFACT_FORMAT
from submission.platform import Limits
from submission.sources import is_folder
from submission.spec import Profile, Role

# Raise it when a rule or a fact is added, so that what is remembered is inspected again.
_RULES = 3


class _Remembered(Model):
    private: bool
    facts: ModelFacts


def resolve(source: str, revision: str, token: str | None, limits: Limits | None = None) -> str:
    """The commit of a revision. With `limits`, a private repo that they do not allow looks like a missing one."""
    if is_folder(source):
        return open_source(source, revision, None).commit
    return _admit(source, revision, token, limits)[0]


def inspect(
    source: str, commit: str, *, profile: Profile, role: Role, limits: Limits, token: str | None, cache: Path
) -> ModelFacts:
    # With the repo in the key, knowing a private repo's commit does not get its facts, or its artifact, under another
    # name. A folder's commit is its content.
    subject = [_RULES, ARTIFACT_FORMAT, "" if is_folder(source) else source, commit, profile, role]
    store, key = FolderStore(cache), hashlib.sha256(json.dumps(subject).encode()).hexdigest()[:32] + ".json"
    with suppress(SlipwayError, ValidationError):
        known = _Remembered.model_validate_json(store.get(key) or b"")
        if not known.private or limits.allows_private(source):
            return known.facts
    from checks.preflight.survey import survey

    private = not is_folder(source) and _admit(source, commit, token, limits)[1]
    facts = survey(open_source(source, commit, token), profile, role)
    with suppress(SlipwayError):
        store.put(key, _Remembered(private=private, facts=facts).model_dump_json().encode())
    return facts


def _admit(repo: str, revision: str, token: str | None, limits: Limits | None) -> tuple[str, bool]:
    """The commit, and whether the repo is private."""
    from storage.hub import HubRepo, not_found

    # Any public repo, gated or not, describes itself to anyone. Where that is all it may be, no token is shown.
    may_be_private = limits is None or limits.allows_private(repo)
    info = HubRepo(repo, token if may_be_private else None).info(revision)
    if info.private and not may_be_private:
        raise not_found(repo)
    if info.gated:
        source = open_source(repo, info.commit, token)
        if source.files.get("config.json"):
            read_range(source, "config.json", 0, 1)
    return info.commit, info.private
