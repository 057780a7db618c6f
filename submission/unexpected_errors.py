"""Conversion of any exception to a `SlipwayError`, so that it fails one submission and not a whole command."""

import traceback
from pathlib import Path

from submission.disk import disk_full_error, is_full, is_out_of_space, mentions_no_space, preferred_temp_folder
from submission.errors import DiskFullError, InternalError, SlipwayError


def to_slipway_error(cause: Exception) -> SlipwayError:
    if type(cause) is SlipwayError and mentions_no_space(str(cause)):
        return DiskFullError(str(cause))
    if isinstance(cause, SlipwayError):
        return cause
    if isinstance(cause, OSError) and is_out_of_space(cause):
        if isinstance(cause.filename, str | Path):
            return disk_full_error(Path(cause.filename))
        return DiskFullError(f"A disk is full ({cause.strerror}). `df` shows which. Make room on it, and try again.")
    if isinstance(cause, FileNotFoundError) and "No usable temporary directory" in str(cause):
        folder = preferred_temp_folder()
        return disk_full_error(folder) if is_full(folder) else SlipwayError(str(cause))
    if isinstance(cause, OSError):
        return SlipwayError(str(cause))
    frames = [f"{'/'.join(Path(f.filename).parts[-2:])}:{f.lineno}" for f in traceback.extract_tb(cause.__traceback__)]
    return InternalError(
        f"Slipway did not foresee this: {type(cause).__name__}: {str(cause)[:500]} (at {' > '.join(frames[-3:])}). "
        "Please report it."
    )
