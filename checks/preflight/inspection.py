"""Finds a source's commit, and learns the facts of that commit once.

Every preview comes through here, so what only a first inspection needs is imported there.
"""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from storage.folder import FolderStore
from storage.source import open_source, read_range
from submission.errors import SlipwayError
from submission.facts import ModelFacts, TemplateTrial
from submission.model import Model
from submission.plan import ARTIFACT_FORMAT
from submission.platform import Limits
from submission.sources import ADAPTER_CONFIG, is_folder
from submission.spec import Profile, Role

# Raise it when a rule or a fact is added, so that what is remembered is inspected again.
_RULES = 4


class _Remembered(Model):
    private: bool
    facts: ModelFacts


def resolve(source: str, revision: str, token: str | None, limits: Limits | None = None) -> str:
    """The commit of a revision. With `limits`, a private repo that they do not allow looks like a missing one."""
    if is_folder(source):
        return open_source(source, revision, None).commit
    return _admit(source, revision, token, limits)[0]


def inspect(
    source: str,
    commit: str,
    *,
    profile: Profile,
    role: Role,
    limits: Limits,
    token: str | None,
    cache: Path,
    base: str | None = None,
    base_revision: str = "main",
) -> ModelFacts:
    """An adapter is inspected as merged into `base`, or else into the model that it names."""
    # With the repo in the key, knowing a private repo's commit does not get its facts, or its artifact, under another
    # name. A folder's commit is its content.
    subject = ["" if is_folder(source) else source, commit, profile, role]
    if not base and base_revision == "main" and (known := _recall(cache, subject, source, limits)):
        return known
    from checks.preflight.survey import survey
    from quantize.adapters.source import Merged, base_of

    private = not is_folder(source) and _admit(source, commit, token, limits)[1]
    opened, of_the_base = open_source(source, commit, token), {}
    if named := base_of(opened, source, base, base_revision):
        base, base_commit = named[0], resolve(*named, token, limits)
        subject += [*named, base_commit]
        of_the_base = {"base_repo": base, "base_revision": named[1], "base_commit": base_commit}
        if known := _recall(cache, subject, source, limits):
            return known
        opened = Merged(opened, open_source(base, base_commit, token), base)
    facts = survey(opened, profile, role).model_copy(update=of_the_base)
    with suppress(SlipwayError):
        FolderStore(cache).put(_key(subject), _Remembered(private=private, facts=facts).model_dump_json().encode())
    return facts


def try_chat_template(
    source: str, facts: ModelFacts, arguments: Mapping[str, Any], *, role: Role, token: str | None, cache: Path
) -> TemplateTrial:
    """Of a source that `inspect` has admitted."""
    text = json.dumps(arguments, sort_keys=True)
    if facts.template and facts.template.arguments == text:
        return facts.template
    store, key = FolderStore(cache), _key(["template", facts.commit, facts.base_commit, role, text])
    with suppress(SlipwayError, ValidationError):
        return TemplateTrial.model_validate_json(store.get(key) or b"")
    from checks.preflight.chat_trial import trial_of
    from quantize.adapters.source import open_model

    trial = trial_of(open_model(source, facts.commit, token, facts.base_repo, facts.base_commit or "main"), text, role)
    with suppress(SlipwayError):
        store.put(key, trial.model_dump_json().encode())
    return trial


def _key(subject: list[Any]) -> str:
    return hashlib.sha256(json.dumps([_RULES, ARTIFACT_FORMAT, *subject]).encode()).hexdigest()[:32] + ".json"


def _recall(cache: Path, subject: list[Any], source: str, limits: Limits) -> ModelFacts | None:
    with suppress(SlipwayError, ValidationError):
        known = _Remembered.model_validate_json(FolderStore(cache).get(_key(subject)) or b"")
        if not known.private or limits.allows_private(source):
            return known.facts
    return None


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
        if name := next((name for name in ("config.json", ADAPTER_CONFIG) if source.files.get(name)), None):
            read_range(source, name, 0, 1)
    return info.commit, info.private
