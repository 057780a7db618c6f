"""The errors that users see. Their text says what was found, where, and what to do; it is shown without a traceback."""


class SlipwayError(Exception):
    """Something failed for a reason that the message explains."""

    exit_code = 1


class RefusedError(SlipwayError):
    """The input cannot work, so trying again is pointless."""

    exit_code = 2


class _RepoError(RefusedError):
    def __init__(self, message: str, repo: str = "") -> None:
        super().__init__(message)
        self.repo = repo


class GatedRepoError(_RepoError):
    """The repo's terms were not accepted with the token in use, or there is no token."""


class HiddenRepoError(_RepoError):
    """The repo is missing or private. Which of the two is not told."""


def refuse(subject: str, problems: list[str]) -> None:
    """Raise one refusal for all of `problems`, if there are any."""
    if len(problems) == 1:
        raise RefusedError(f"{subject}: {problems[0]}")
    if problems:
        raise RefusedError(f"{subject} has {len(problems)} problems:\n" + "\n".join(f"  - {p}" for p in problems))
