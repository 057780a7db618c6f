"""Any exception as an error that a user can read, so that it ends one submission's work and not a whole command."""

import traceback
from pathlib import Path

from submission.errors import SlipwayError


def as_error(cause: Exception) -> SlipwayError:
    if isinstance(cause, SlipwayError):
        return cause
    if isinstance(cause, OSError):
        return SlipwayError(str(cause))
    places = [f"{'/'.join(Path(f.filename).parts[-2:])}:{f.lineno}" for f in traceback.extract_tb(cause.__traceback__)]
    return SlipwayError(
        f"Slipway did not foresee this: {type(cause).__name__}: {str(cause)[:500]} (at {' > '.join(places[-3:])}). "
        "Please report it."
    )
