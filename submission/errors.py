"""The errors that users see. Their text says what was found, where, and what to do; it is shown without a traceback."""


class SlipwayError(Exception):
    """Something failed for a reason that the message explains."""

    exit_code = 1
    # Programs branch on the code, so it never changes. docs/errors.md lists them all.
    code = "failed"
    # True if the same call can succeed later, with no change to its input.
    retryable = True
    # Set by `submit`, whose caller does not know which id it chose.
    submission_id: str | None = None

    def __init__(self, cause: str = "", *, hint: str = "") -> None:
        """`hint` advises running `slipway doctor`. It is separate so that `doctor` itself can leave it out."""
        super().__init__(cause)
        self.cause, self.hint = cause, hint
        # Code that cleans up after the error says here what became of the stack.
        self.outcome = ""

    def __init_subclass__(cls) -> None:
        ERRORS.setdefault(cls.code, cls)

    def __str__(self) -> str:
        return "\n".join(filter(None, [self.cause + self.hint, self.outcome]))

    def as_json(self) -> dict[str, str | bool]:
        return {"error": str(self), "code": self.code, "retryable": self.retryable}


# The class that introduces each code. Subclasses add themselves.
ERRORS: dict[str, type[SlipwayError]] = {SlipwayError.code: SlipwayError}


class RefusedError(SlipwayError):
    """The input was refused before anything was changed."""

    exit_code = 2
    code = "invalid_input"
    retryable = False


class _RepoError(RefusedError):
    def __init__(self, cause: str, repo: str = "") -> None:
        super().__init__(cause)
        self.repo = repo


class GatedRepoError(_RepoError):
    """The repo's terms were not accepted with the token in use, or there is no token."""

    code = "repo_gated"


class HiddenRepoError(_RepoError):
    """The repo is missing or private. The Hub does not say which."""

    code = "repo_not_found"


class UnknownSubmissionError(RefusedError):
    code = "not_found"


class ExpiredError(RefusedError):
    code = "expired"


class CapacityError(RefusedError):
    """The platform, or the developer's share of it, is full."""

    code = "capacity"
    retryable = True


class IdempotencyError(RefusedError):
    """An idempotency key was used before for another submission."""

    code = "idempotency_conflict"


class NotProvenError(RefusedError):
    """The arena's votes do not show that a submission beats the incumbent."""

    code = "not_proven"
    retryable = True


class CheckFailedError(SlipwayError):
    """The endpoint started, and did not pass the stress check."""

    code = "check_failed"
    retryable = False


class BusyError(SlipwayError):
    """Another update holds the stack."""

    code = "busy"


class DiskFullError(SlipwayError):
    code = "disk_full"


class InternalError(SlipwayError):
    """A fault in Slipway itself."""

    code = "internal"
    retryable = False


def error_with_code(code: str, message: str) -> SlipwayError:
    """Rebuilds an error that another process reported, or that the journal kept."""
    return ERRORS.get(code, SlipwayError)(message)


def refuse_if_any(subject: str, problems: list[str]) -> None:
    """Raises one refusal for all of `problems`, if there are any."""
    if len(problems) == 1:
        raise RefusedError(f"{subject}: {problems[0]}")
    if problems:
        raise RefusedError(f"{subject} has {len(problems)} problems:\n" + "\n".join(f"  - {p}" for p in problems))
