"""The Hugging Face Hub, or the mirror that HF_ENDPOINT names, as a source.

Its three routes are asked directly: huggingface_hub downloads only whole files, and to disk.
"""

import os
import re
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import requests

from storage.folder_source import cores
from storage.transport import RangeReader, TransientError, Transport, network_fault
from submission.errors import GatedRepoError, HiddenRepoError, RefusedError, SlipwayError
from submission.text import visible

COMMIT = re.compile(r"[0-9a-f]{40}")

_CONNECTIONS = 8
_TREE_PAGES = 100
# It has no code of its own, so huggingface_hub too knows it by these words.
_DISABLED = "Access to this resource is disabled"


@dataclass(frozen=True)
class RepoInfo:
    commit: str
    private: bool
    gated: bool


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
            raise RefusedError("The Hub token holds spaces or characters that no token has. Copy it again.")
        self.repo = repo
        self.transport = Transport((os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/"), token, stop)
        self._has_token = bool(token)
        self._api = f"{self.transport.endpoint}/api/models/{quote(repo)}"

    def info(self, revision: str) -> RepoInfo:
        try:
            info, _ = self._json(f"{self._api}/revision/{quote(revision, safe='')}", revision)
        except _AmbiguousError:
            self._json(self._api, None)
            if COMMIT.fullmatch(revision) and (main := self._main_at(revision)):
                return main
            raise self._no_revision(revision) from None
        if not isinstance(info, dict) or not COMMIT.fullmatch(str(info.get("sha"))):
            raise self._not_a_hub()
        return RepoInfo(info["sha"], bool(info.get("private")), bool(info.get("gated")))

    def at(self, revision: str) -> "HubSource":
        commit = revision if COMMIT.fullmatch(revision) else self.info(revision).commit
        try:
            files = self._tree(commit)
        except _AmbiguousError:
            if not self._main_at(commit):
                raise
            files = self._tree("main")
            # A push may have come between.
            if not self._main_at(commit):
                raise
        return HubSource(self, commit, files)

    def refusal(self, response: requests.Response, revision: str | None, name: str | None = None) -> SlipwayError:
        status, code = response.status_code, response.headers.get("X-Error-Code")
        message = visible(response.headers.get("X-Error-Message", "")[:300]).rstrip(".")
        if message == _DISABLED:
            return RefusedError(f"The Hub says of {self.repo}: {message}. Submit another repo.")
        if code == "GatedRepo":
            remedy = "with the account of the token in use" if self._has_token else "and set HF_TOKEN"
            return GatedRepoError(f"{self.repo} is gated. Accept its terms on its Hub page, {remedy}.", self.repo)
        if code == "RevisionNotFound" and revision:
            return self._no_revision(revision)
        if status == 404 and name and code != "RepoNotFound":
            return RefusedError(f"{self.repo} lists {name}, but the Hub does not have it. Upload it again.")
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

    def _tree(self, revision: str) -> dict[str, int]:
        files: dict[str, int] = {}
        url: str | None = f"{self._api}/tree/{revision}"
        for _ in range(_TREE_PAGES):
            if url is None:
                return files
            entries, url = self._json(url, revision)
            try:
                files |= {str(entry["path"]): int(entry["size"]) for entry in entries if entry["type"] == "file"}
            except (TypeError, KeyError, ValueError):
                raise self._not_a_hub() from None
        raise RefusedError(f"{self.repo} has too many files to be one checkpoint. Give it a repo of its own.")

    def _json(self, url: str, revision: str | None) -> tuple[Any, str | None]:
        """The document at `url`, and the address of its next page."""

        def once() -> tuple[Any, str | None]:
            with self.transport.get(url) as response:
                if not response.ok:
                    raise self.refusal(response, revision)
                try:
                    return response.json(), response.links.get("next", {}).get("url")
                except requests.JSONDecodeError:
                    raise TransientError("the answer is not JSON") from None
                except requests.RequestException as error:
                    raise network_fault(error) from None

        return self.transport.retrying(self.repo, once)

    def _no_revision(self, revision: str) -> RefusedError:
        return RefusedError(f"{self.repo} has no revision {revision}. Name one of its branches, tags or commits.")

    def _not_a_hub(self) -> SlipwayError:
        return SlipwayError(f"The answer about {self.repo} is not one that a Hub gives. Check HF_ENDPOINT.")


class HubSource:
    def __init__(self, repo: HubRepo, commit: str, files: dict[str, int]) -> None:
        self.label = f"{repo.repo}@{commit[:7]}"
        self.commit = commit
        self.files = files
        self._repo = repo

    @property
    def streams(self) -> int:
        # Without ranges every reader starts at the first byte, so a single one costs least.
        return 1 if self._repo.transport.ignores_ranges else min(max(_CONNECTIONS, cores()), 2 * _CONNECTIONS)

    def open(self, name: str) -> RangeReader:
        transport = self._repo.transport
        url = f"{transport.endpoint}/{quote(self._repo.repo)}/resolve/{self.commit}/{quote(name)}"
        return RangeReader(
            transport,
            url,
            f"{name} of {self.label}",
            self.files[name],
            lambda response: self._repo.refusal(response, self.commit, name),
        )

    def confirm(self) -> None:
        """A commit never changes."""


class _AmbiguousError(RefusedError):
    """A mirror's bare 404, which does not say whether the repo or the revision is missing."""
