"""Reads from git which files have changed, and what they held before."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from submission.errors import RefusedError

# The modes of regular files in git, 100644 and 100755, begin with this.
_REGULAR_FILE = "100"


@dataclass(frozen=True)
class Baseline:
    """The commits that a deploy workflow has worked on."""

    # The last commit that it deployed and pruned in full. None until a run has finished.
    commit: str | None = None
    # The commits that later runs began to deploy, and may have deployed in part.
    attempted: tuple[str, ...] = ()

    @property
    def commits(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [self.commit, *self.attempted])))


@dataclass(frozen=True)
class GitChanges:
    touched: set[Path]
    # The path and blob id of each earlier version of the touched files, the newest first.
    old_versions: list[tuple[Path, str]]
    # False if it is not known what was deployed before these changes, so that any file may need deploying.
    has_known_start: bool

    @classmethod
    def since(cls, start: str | Baseline, inside: Path) -> "GitChanges":
        """Compares the working tree with every commit from `start` on, since a failed run may have deployed any."""
        root = repository_root(inside)
        baseline = start if isinstance(start, Baseline) else Baseline(start)
        found = {revision: _resolve(root, revision) for revision in baseline.commits}
        has_known_start = baseline.commit is not None and all(found.values())
        if not has_known_start and isinstance(start, str):
            raise RefusedError(f"git knows no commit {start} here. In a shallow clone, fetch more of the history.")
        if not has_known_start and _git(root, "rev-parse", "--is-shallow-repository").strip() == "true":
            raise RefusedError("This is a shallow clone, which hides deleted files. Fetch the whole history.")
        base = found.get(baseline.commit or "")
        tips = ["HEAD", *filter(None, found.values())]
        commits = _git(root, "rev-list", "--first-parent", *tips, *([f"^{base}"] if base else [])).split()
        commits += [base] if base else []
        differences = [each for commit in commits for each in _differences(root, commit)]
        untracked = _git(root, "ls-files", "-z", "--others", "--exclude-standard").split("\0")[:-1]
        touched = {path for path, _ in differences} | {root / name for name in untracked}
        return cls(touched, list(dict.fromkeys((path, blob) for path, blob in differences if blob)), has_known_start)

    def touches(self, path: Path) -> bool:
        return path in self.touched or Path(os.path.realpath(path)) in self.touched

    def touches_settings(self, platform_file: Path | None) -> bool:
        """Returns True if the platform file or the gate's conversations changed, which concerns every submission."""
        if platform_file is None:
            return False
        return self.touches(platform_file.absolute()) or any(path.suffix == ".jsonl" for path in self.touched)


def head_commit(inside: Path) -> str:
    return _git(repository_root(inside), "rev-parse", "--verify", "HEAD").strip()


def has_commit(inside: Path, revision: str) -> bool:
    return _resolve(repository_root(inside), revision) is not None


def is_in_history(inside: Path, commit: str) -> bool:
    """Returns True if the commit is HEAD, or is reached from HEAD by first parents."""
    return commit in _git(repository_root(inside), "rev-list", "--first-parent", "HEAD").split()


def read_blob(inside: Path, blob: str) -> bytes:
    return os.fsencode(_git(repository_root(inside), "cat-file", "blob", blob))


def last_versions(path: Path) -> list[tuple[Path, str]]:
    """Returns the paths and blob ids that a missing path had before it was deleted."""
    with suppress(RefusedError):  # no git, no repository, or no such path in it
        root = repository_root(path)
        deleting = _git(root, "rev-list", "-1", "HEAD", "--", str(path)).strip()
        for commit in ("HEAD", f"{deleting}^"):
            if found := [(was, blob) for was, blob in _differences(root, commit) if blob and was.is_relative_to(path)]:
                return found
    return []


def _differences(root: Path, commit: str) -> Iterator[tuple[Path, str]]:
    """Yields each path that differs between `commit` and the working tree, with its blob id if it was a file."""
    entries = _git(root, "diff", "--raw", "-z", "--no-renames", "--no-abbrev", commit, "--").split("\0")
    for header, name in zip(entries[::2], entries[1::2], strict=False):
        mode, _, blob, *_ = header.lstrip(":").split()
        yield root / name, blob if mode.startswith(_REGULAR_FILE) else ""


def _resolve(root: Path, revision: str) -> str | None:
    with suppress(RefusedError):
        return _git(root, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").strip()
    return None


def repository_root(path: Path) -> Path:
    folder = next(folder for folder in (path, *path.parents) if folder.is_dir())
    return Path(os.path.normpath(folder / _git(folder, "rev-parse", "--show-cdup").rstrip("\n")))


def _git(folder: Path, *arguments: str) -> str:
    try:
        done = subprocess.run(["git", "--literal-pathspecs", *arguments], cwd=folder, capture_output=True)
    except OSError as error:
        raise RefusedError(f"Earlier versions of files are read with git, which cannot be run: {error}") from None
    if done.returncode:
        raise RefusedError(f"git cannot read the history of {folder}: {done.stderr.decode(errors='replace').strip()}")
    return os.fsdecode(done.stdout)
