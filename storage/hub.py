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
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from storage.folder_source import cores
from storage.hub_api import hub_api
from storage.hub_transport import RangeReader, TransientError, Transport, to_transient_error
from submission.errors import GatedRepoError, HiddenRepoError, RefusedError, SlipwayError
from submission.escaping import escaped
from submission.sources import UnavailableError, join_subfolder, model_folders

COMMIT = re.compile(r"[0-9a-f]{40}")

_MIN_READERS, _MAX_READERS = 8, 16
_MAX_ENTRIES, _MAX_NESTED_ENTRIES = 100_000, 1000
# The Hub's error for a disabled repo has no X-Error-Code, so only its message identifies it.
_DISABLED_MESSAGE = "Access to this resource is disabled"
# The Hub's message, also without a code, for a fine-grained token that may not read gated repos.
_GATED_SCOPE_MESSAGE = "access to public gated repositories"


@dataclass(frozen=True)
class RepoInfo:
    commit: str
    private: bool
    gated: bool
    # The base_model of the repo's card, if the repo counts as a quantization of it. Often the Hub only guesses that.
    quantized_from: str | None


def repo_not_found_error(repo: str, detail: str = "") -> HiddenRepoError:
    """Returns one error for both a missing and a private repo, so that a submitter cannot tell which it is."""
    return HiddenRepoError(
        f"{repo} is not on the Hub, or is private{detail}. Check its spelling. A private repo needs a token that can "
        "read it (HF_TOKEN), and an entry in the platform's limits.private_repos.",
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
                if not info.sha or not COMMIT.fullmatch(info.sha):
                    raise ValueError("no commit")
        except _AmbiguousNotFoundError:
            with self._api(None) as api:
                api.model_info(self.repo)  # raises if the repo itself is missing
            if COMMIT.fullmatch(revision) and (main := self._main_if_at(revision)):
                return main
            raise self._no_revision_error(revision) from None
        return RepoInfo(info.sha, bool(info.private), bool(info.gated), _quantized_from(info))

    def at(self, revision: str, subfolder: str = "") -> "HubSource":
        """Opens the files of one revision."""
        commit = revision if COMMIT.fullmatch(revision) else self.info(revision).commit
        try:
            return HubSource(self, commit, self.files(commit, subfolder), subfolder)
        except (_AmbiguousNotFoundError, _MissingFolderError):
            if not subfolder:
                raise
        top = self.at(commit)
        found = model_folders(top.nested_files())
        hint = f"Models are in {escaped(', '.join(found[:5]))}" if found else "Check its spelling and its case"
        raise RefusedError(f"{top.label} has no folder {subfolder}. {hint}.")

    def files(self, commit: str, subfolder: str, recursive: bool = False) -> dict[str, int]:
        """Returns the size of each file, by its path within `subfolder`. A recursive listing is cut short."""
        try:
            return self._list_files(commit, subfolder, recursive)
        except _AmbiguousNotFoundError:
            if not self._main_if_at(commit):
                raise
            files = self._list_files("main", subfolder, recursive)
            # A push may have moved main during the listing.
            if not self._main_if_at(commit):
                raise
            return files

    def error_for(self, response: requests.Response, revision: str | None, name: str | None = None) -> SlipwayError:
        status, code = response.status_code, response.headers.get("X-Error-Code")
        message = escaped(response.headers.get("X-Error-Message", "")[:300]).rstrip(".")
        if message == _DISABLED_MESSAGE:
            return UnavailableError(f"The Hub says of {self.repo}: {message}. Submit another repo.")
        if code == "GatedRepo":
            remedy = "with the account of the token in use" if self._has_token else "and set HF_TOKEN"
            return GatedRepoError(f"{self.repo} is gated. Accept its terms on its Hub page, {remedy}.", self.repo)
        if status == 403 and _GATED_SCOPE_MESSAGE in f"{message} {_error_in_body(response)}":
            return GatedRepoError(
                f"{self.repo} is gated, and the fine-grained token in use may not read gated repos. In the token's "
                "settings on the Hub, enable read access to public gated repos, or use a token of the Read type.",
                self.repo,
            )
        if code == "RevisionNotFound" and revision:
            return self._no_revision_error(revision)
        if status == 404 and name and code != "RepoNotFound":
            return UnavailableError(f"{self.repo} lists {name}, but the Hub does not have it. Upload it again.")
        if code == "EntryNotFound":
            return _MissingFolderError(f"The Hub has no files for {self.repo}. Upload the model.")
        if status == 404 and revision and not code:
            return _AmbiguousNotFoundError(f"{self.repo} is not on the Hub, or has no revision {revision}. Check both.")
        if status == 401 and self._has_token:
            return repo_not_found_error(self.repo, ", or the token in use is no longer valid")
        if status in (401, 403, 404):
            return repo_not_found_error(self.repo)
        why = f": {message}" if message else ""
        return SlipwayError(f"The Hub answers HTTP {status} for {name or 'the listing'} of {self.repo}{why}.")

    def _main_if_at(self, commit: str) -> RepoInfo | None:
        """Returns main's info if main is at `commit`, since some mirrors know a commit only by its branch."""
        with suppress(RefusedError):
            if (main := self.info("main")).commit == commit:
                return main
        return None

    def _list_files(self, revision: str, subfolder: str, recursive: bool) -> dict[str, int]:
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
                    raise self.error_for(response, revision)
                try:
                    return response.json(object_hook=_without_evaluations), response.links.get("next", {}).get("url")
                except requests.JSONDecodeError:
                    raise TransientError("the answer is not JSON") from None
                except requests.RequestException as error:
                    raise to_transient_error(error) from None

        try:
            with hub_api(self.transport.endpoint, partial(self.transport.retrying, self.repo, get_page)) as api:
                yield api
        except HFValidationError:
            raise repo_not_found_error(self.repo) from None
        except (TypeError, KeyError, ValueError, AttributeError, httpx.InvalidURL):
            raise SlipwayError(f"The reply for {self.repo} is not one that a Hub gives. Check HF_ENDPOINT.") from None

    def _no_revision_error(self, revision: str) -> RefusedError:
        return UnavailableError(f"{self.repo} has no revision {revision}. Name one of its branches, tags or commits.")


class HubSource:
    def __init__(self, repo: HubRepo, commit: str, files: dict[str, int], subfolder: str = "") -> None:
        self.label = f"{join_subfolder(repo.repo, subfolder)}@{commit[:7]}"
        self.commit, self.files, self._repo, self._subfolder = commit, files, repo, subfolder

    @property
    def max_readers(self) -> int:
        # Without ranges every reader starts at the first byte, so a single one costs least.
        return 1 if self._repo.transport.ignores_ranges else min(max(_MIN_READERS, cores()), _MAX_READERS)

    def open(self, name: str) -> RangeReader:
        transport, path = self._repo.transport, f"{self._subfolder}/{name}".lstrip("/")
        url = f"{transport.endpoint}/{quote(self._repo.repo)}/resolve/{self.commit}/{quote(path)}"
        to_error = partial(self._repo.error_for, revision=self.commit, name=path)
        return RangeReader(transport, url, f"{name} of {self.label}", self.files[name], to_error)

    def nested_files(self) -> list[str]:
        return [path for path in self._repo.files(self.commit, self._subfolder, recursive=True) if "/" in path]

    def quantized_from(self) -> str | None:
        return None if self._subfolder else self._repo.info(self.commit).quantized_from

    def require_unchanged(self) -> None:
        """Does nothing, since a commit never changes."""


class _AmbiguousNotFoundError(UnavailableError):
    """A mirror's bare 404, which does not say whether the repo or the revision is missing."""


class _MissingFolderError(RefusedError):
    """The commit exists, but the requested folder is not in it."""


def _error_in_body(response: requests.Response) -> str:
    with suppress(requests.RequestException):
        return next(response.iter_content(1024), b"").decode(errors="replace")
    return ""


def _without_evaluations(fields: dict[str, Any]) -> dict[str, Any]:
    """Drops a model card's evaluation results, since `HfApi` warns or raises if they are malformed."""
    return {key: value for key, value in fields.items() if key not in ("model-index", "eval_results", "evalResults")}


def _quantized_from(info: ModelInfo) -> str | None:
    """Reads the tags that the Hub derives from a model card, or else the card's own fields."""
    card, links = info.card_data, [str(tag).split(":") for tag in info.tags or ()]
    links = [link[1:] for link in links if len(link) == 3 and link[0] == "base_model"]
    if not links and isinstance(card, ModelCardData) and (named := card.get("base_model")):
        relation = card.get("base_model_relation") or "quantized"
        links = [[str(relation), str(name)] for name in (named if isinstance(named, list) else [named])]
    return links[0][1] if len(links) == 1 and links[0][0] == "quantized" else None
