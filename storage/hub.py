"""A model repo on the Hugging Face Hub, or on the mirror that HF_ENDPOINT names.

`HfApi` reads the metadata. Files are read by range requests, since huggingface_hub downloads only whole files to disk.
"""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any
from urllib.parse import quote

import requests
from huggingface_hub import HfApi, ModelCardData, ModelInfo, RepoFile
from huggingface_hub.errors import HFValidationError

from storage.folder_source import cores
from storage.hub_api import InvalidURL, hub_api
from storage.transport import RangeReader, TransientError, Transport, network_fault
from submission.errors import GatedRepoError, HiddenRepoError, RefusedError, SlipwayError
from submission.sources import UnavailableError, join_subfolder, model_folders
from submission.text import visible

COMMIT = re.compile(r"[0-9a-f]{40}")

_CONNECTIONS = 8
_MAX_ENTRIES, _MAX_NESTED_ENTRIES = 100_000, 1000
# It has no code of its own, so huggingface_hub too knows it by these words.
_DISABLED = "Access to this resource is disabled"
# The Hub's words, again with no code, for a fine-grained token that lacks the permission for gated repos.
_NO_GATED_SCOPE = "access to public gated repositories"


@dataclass(frozen=True)
class RepoInfo:
    commit: str
    private: bool
    gated: bool
    # The model that its card names as the one it was quantized from. The Hub only guesses this relation.
    quantized_from: str | None = None


def not_found(repo: str, detail: str = "") -> HiddenRepoError:
    """The same words for a missing repo and a private one, so that an outsider cannot tell which it is."""
    return HiddenRepoError(
        f"{repo} is not on the Hub, or is private{detail}. Check its spelling. A private repo needs a token that can "
        "read it (HF_TOKEN), and a place in the platform's limits.private_repos.",
        repo,
    )


class HubRepo:
    def __init__(self, repo: str, token: str | None, stop: threading.Event | None = None) -> None:
        token = (token or "").strip()
        if not re.fullmatch(r"[!-~]*", token):
            raise UnavailableError("The Hub token holds spaces or characters that no token has. Copy it again.")
        self.repo = repo
        self.transport = Transport((os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/"), token, stop)
        self._has_token = bool(token)

    def info(self, revision: str) -> RepoInfo:
        try:
            with self._api(revision) as api:
                info = api.model_info(self.repo, revision=revision)
        except _AmbiguousError:
            with self._api(None) as api:
                api.model_info(self.repo)
            if COMMIT.fullmatch(revision) and (main := self._main_at(revision)):
                return main
            raise self._no_revision(revision) from None
        if not info.sha or not COMMIT.fullmatch(str(info.sha)):
            raise self._not_a_hub()
        return RepoInfo(info.sha, bool(info.private), bool(info.gated), _quantized_from(info))

    def at(self, revision: str, subfolder: str = "") -> "HubSource":
        commit = revision if COMMIT.fullmatch(revision) else self.info(revision).commit
        try:
            return HubSource(self, commit, self.files(commit, subfolder), subfolder)
        except (_AmbiguousError, _MissingEntryError):
            if not subfolder:
                raise
        top = self.at(commit)
        found = model_folders(top.nested_files())
        hint = f"Models are in {visible(', '.join(found[:5]))}" if found else "Check its spelling and its case"
        raise RefusedError(f"{top.label} has no folder {subfolder}. {hint}.")

    def files(self, commit: str, subfolder: str, recursive: bool = False) -> dict[str, int]:
        """Returns the size of each file, by its path within `subfolder`. A recursive listing is cut short."""
        try:
            return self._tree(commit, subfolder, recursive)
        except _AmbiguousError:
            if not self._main_at(commit):
                raise
            files = self._tree("main", subfolder, recursive)
            # A push may have come between.
            if not self._main_at(commit):
                raise
            return files

    def refusal(self, response: requests.Response, revision: str | None, name: str | None = None) -> SlipwayError:
        status, code = response.status_code, response.headers.get("X-Error-Code")
        message = visible(response.headers.get("X-Error-Message", "")[:300]).rstrip(".")
        if message == _DISABLED:
            return UnavailableError(f"The Hub says of {self.repo}: {message}. Submit another repo.")
        if code == "GatedRepo":
            remedy = "with the account of the token in use" if self._has_token else "and set HF_TOKEN"
            return GatedRepoError(f"{self.repo} is gated. Accept its terms on its Hub page, {remedy}.", self.repo)
        if status == 403 and _NO_GATED_SCOPE in f"{message} {_error_in_body(response)}":
            return GatedRepoError(
                f"{self.repo} is gated, and the fine-grained token in use may not read gated repos. In the token's "
                "settings on the Hub, enable read access to public gated repos, or use a token of the Read type.",
                self.repo,
            )
        if code == "RevisionNotFound" and revision:
            return self._no_revision(revision)
        if status == 404 and name and code != "RepoNotFound":
            return UnavailableError(f"{self.repo} lists {name}, but the Hub does not have it. Upload it again.")
        if code == "EntryNotFound":
            return _MissingEntryError(f"The Hub has no files for {self.repo}. Upload the model.")
        if status == 404 and revision and not code:
            return _AmbiguousError(f"{self.repo} is not on the Hub, or has no revision {revision}. Check both.")
        if status == 401 and self._has_token:
            return not_found(self.repo, ", or the token in use is no longer valid")
        if status in (401, 403, 404):
            return not_found(self.repo)
        why = f": {message}" if message else ""
        return SlipwayError(f"The Hub answers HTTP {status} for {name or 'the listing'} of {self.repo}{why}.")

    def _main_at(self, commit: str) -> RepoInfo | None:
        """Some mirrors describe a commit only under the name of the branch that is at it."""
        with suppress(RefusedError):
            if (main := self.info("main")).commit == commit:
                return main
        return None

    def _tree(self, revision: str, subfolder: str, recursive: bool) -> dict[str, int]:
        with self._api(revision) as api:
            tree = api.list_repo_tree(self.repo, subfolder, revision=revision, recursive=recursive)
            entries = list(islice(tree, _MAX_NESTED_ENTRIES if recursive else _MAX_ENTRIES + 1))
            if len(entries) > _MAX_ENTRIES:
                raise RefusedError(f"{self.repo} has too many files to be one checkpoint. Give it a repo of its own.")
            return {e.path.removeprefix(f"{subfolder}/"): int(e.size) for e in entries if isinstance(e, RepoFile)}

    @contextmanager
    def _api(self, revision: str | None) -> Iterator[HfApi]:
        """Yields an `HfApi` that has the retries of `transport` and raises Slipway's errors."""

        def get_page(url: str) -> tuple[Any, str | None]:
            with self.transport.get(url) as response:
                if not response.ok:
                    raise self.refusal(response, revision)
                try:
                    return response.json(object_hook=_without_evaluations), response.links.get("next", {}).get("url")
                except requests.JSONDecodeError:
                    raise TransientError("the answer is not JSON") from None
                except requests.RequestException as error:
                    raise network_fault(error) from None

        retrying = partial(self.transport.retrying, self.repo)
        try:
            with hub_api(self.transport.endpoint, lambda url: retrying(partial(get_page, url))) as api:
                yield api
        except HFValidationError:
            raise not_found(self.repo) from None
        except (TypeError, KeyError, ValueError, AttributeError, InvalidURL):
            raise self._not_a_hub() from None

    def _no_revision(self, revision: str) -> RefusedError:
        return UnavailableError(f"{self.repo} has no revision {revision}. Name one of its branches, tags or commits.")

    def _not_a_hub(self) -> SlipwayError:
        return SlipwayError(f"The answer about {self.repo} is not one that a Hub gives. Check HF_ENDPOINT.")


class HubSource:
    def __init__(self, repo: HubRepo, commit: str, files: dict[str, int], subfolder: str = "") -> None:
        self.label = f"{join_subfolder(repo.repo, subfolder)}@{commit[:7]}"
        self.commit = commit
        self.files = files
        self._repo, self._subfolder = repo, subfolder

    @property
    def streams(self) -> int:
        # Without ranges every reader starts at the first byte, so a single one costs least.
        return 1 if self._repo.transport.ignores_ranges else min(max(_CONNECTIONS, cores()), 2 * _CONNECTIONS)

    def open(self, name: str) -> RangeReader:
        transport, path = self._repo.transport, f"{self._subfolder}/{name}".lstrip("/")
        url = f"{transport.endpoint}/{quote(self._repo.repo)}/resolve/{self.commit}/{quote(path)}"
        return RangeReader(
            transport,
            url,
            f"{name} of {self.label}",
            self.files[name],
            lambda response: self._repo.refusal(response, self.commit, path),
        )

    def nested_files(self) -> list[str]:
        return [path for path in self._repo.files(self.commit, self._subfolder, recursive=True) if "/" in path]

    def quantized_from(self) -> str | None:
        return None if self._subfolder else self._repo.info(self.commit).quantized_from

    def confirm(self) -> None:
        """A commit never changes."""


class _AmbiguousError(UnavailableError):
    """A mirror's bare 404, which does not say whether the repo or the revision is missing."""


class _MissingEntryError(RefusedError):
    """The commit exists, but the folder does not."""


def _error_in_body(response: requests.Response) -> str:
    with suppress(requests.RequestException):
        return next(response.iter_content(1024), b"").decode(errors="replace")
    return ""


def _without_evaluations(fields: dict[str, Any]) -> dict[str, Any]:
    """Drops a model card's evaluation results, since `HfApi` warns or raises if its author wrote them wrongly."""
    return {key: value for key, value in fields.items() if key not in ("model-index", "eval_results", "evalResults")}


def _quantized_from(info: ModelInfo) -> str | None:
    """Reads the tags that the Hub derives from a model card, or else the card's own fields."""
    tags, card = info.tags, info.card_data
    links = [str(tag).split(":") for tag in tags] if isinstance(tags, list) else []
    links = [link[1:] for link in links if len(link) == 3 and link[0] == "base_model"]
    if not links and isinstance(card, ModelCardData) and (named := card.get("base_model")):
        relation = card.get("base_model_relation") or "quantized"
        links = [[str(relation), str(name)] for name in (named if isinstance(named, list) else [named])]
    return links[0][1] if len(links) == 1 and links[0][0] == "quantized" else None
