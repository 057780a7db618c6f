"""Access to a model's source: resolving its commit, and inspecting that commit through a cache of `ModelFacts`.

Every preview runs this module, so what only a cache miss needs is imported lazily.
"""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from storage.folder_store import FolderStore
from storage.source import Source, open_source, read_range
from submission.base_model import FrozenModel
from submission.errors import SlipwayError
from submission.facts import ModelFacts, TemplateTrial
from submission.plan import ARTIFACT_FORMAT, BUILDER_VERSION
from submission.platform import Limits
from submission.sources import ADAPTER_CONFIG, UnavailableError, is_adapter, is_folder, split_subfolder
from submission.spec import Profile, Role

# Increase it when a rule or a fact is added, to invalidate the cache.
_CACHE_VERSION = 7


class _CachedFacts(FrozenModel):
    private: bool
    facts: ModelFacts


def resolve_commit(source: str, revision: str, token: str | None, limits: Limits | None = None) -> str:
    """Returns the commit of a revision. A private repo that `limits` do not allow is reported as missing."""
    if is_folder(source):
        return open_source(source, revision, None).commit
    return _check_access(source, revision, token, limits)[0]


def inspect_model(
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
    """Returns the facts of a commit. An adapter is inspected as merged into `base`, by default the one it names."""
    # The key names the repo; otherwise another could claim a private commit and get its facts and artifact. A folder
    # needs no name, since its commit is a hash of its content.
    identity: list[Any] = ["" if is_folder(source) else source, commit, profile, role]
    if not base and base_revision == "main" and (cached := _read_cache(cache, identity, source, limits)):
        return cached
    from checks.preflight.model_facts import read_model_facts
    from quantize.adapters.source import AdapterSource, open_model

    def open_base(repo: str, revision: str) -> Source:
        return open_source(repo, resolve_commit(repo, revision, token, limits), token)

    private = not is_folder(source) and _check_access(source, commit, token, limits)[1]
    opened = open_model(source, commit, token, base, base_revision, role=role, open_base=open_base)
    extras: dict[str, Any] = {"builder_version": BUILDER_VERSION}
    notes: tuple[str, ...] = ()
    if isinstance(opened, AdapterSource):
        extras.update(base_repo=opened.base_repo, base_revision=opened.base_revision, base_commit=opened.base.commit)
        notes = opened.notes
        identity += [opened.commit, extras, notes]
        if cached := _read_cache(cache, identity, source, limits):
            return cached
    facts = read_model_facts(opened, profile, role)
    facts = facts.model_copy(update={**extras, "notes": (*notes, *facts.notes)})
    entry = _CachedFacts(private=private, facts=facts)
    with suppress(SlipwayError):
        FolderStore(cache).put(_cache_key(identity), entry.model_dump_json().encode())
    return facts


def holds_adapter(source: str, commit: str, token: str | None) -> bool:
    return is_adapter(open_source(source, commit, token).files)


def try_chat_template(
    source: str, facts: ModelFacts, variables: Mapping[str, Any], *, role: Role, token: str | None, cache: Path
) -> TemplateTrial:
    """Returns the cached or new trial of the chat template of a source that `inspect_model` has accepted."""
    text = json.dumps(variables, sort_keys=True)
    if facts.template and facts.template.arguments == text:
        return facts.template
    subfolders = [split_subfolder(each)[1] for each in (source, facts.base_repo or "")]
    store, key = FolderStore(cache), _cache_key(["template", facts.commit, facts.base_commit, *subfolders, role, text])
    with suppress(SlipwayError, ValidationError):
        return TemplateTrial.model_validate_json(store.get(key) or b"")
    from checks.preflight.template_trial import try_checkpoint_template
    from quantize.adapters.source import open_model

    opened = open_model(source, facts.commit, token, facts.base_repo, facts.base_commit or "main", role=role)
    trial = try_checkpoint_template(opened, text, role)
    with suppress(SlipwayError):
        store.put(key, trial.model_dump_json().encode())
    return trial


def _cache_key(identity: list[Any]) -> str:
    return hashlib.sha256(json.dumps([_CACHE_VERSION, ARTIFACT_FORMAT, *identity]).encode()).hexdigest()[:32] + ".json"


def _read_cache(cache: Path, identity: list[Any], source: str, limits: Limits) -> ModelFacts | None:
    with suppress(SlipwayError, ValidationError):
        cached = _CachedFacts.model_validate_json(FolderStore(cache).get(_cache_key(identity)) or b"")
        if not cached.private or limits.allows_private(split_subfolder(source)[0]):
            return cached.facts
    return None


def _check_access(source: str, revision: str, token: str | None, limits: Limits | None) -> tuple[str, bool]:
    """Raises unless the repo may be read. Returns the commit, and whether the repo is private."""
    from storage.hub import HubRepo, repo_not_found_error

    repo, subfolder = split_subfolder(source)
    # A public repo, gated or not, needs no token for its metadata. So send one only if the repo may be private.
    may_be_private = limits is None or limits.allows_private(repo)
    try:
        info = HubRepo(repo, token if may_be_private else None).info(revision)
    except UnavailableError as error:
        if subfolder:
            error.cause += f" If the branch is {revision}/{subfolder}, write its slashes as %2F in a URL."
        raise
    if info.private and not may_be_private:
        raise repo_not_found_error(repo)
    if info.gated:
        opened = open_source(source, info.commit, token)
        if name := next((name for name in ("config.json", ADAPTER_CONFIG) if opened.files.get(name)), None):
            read_range(opened, name, 0, 1)  # raises unless the repo's terms were accepted
    return info.commit, info.private
