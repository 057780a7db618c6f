"""Validates arguments, and resolves a file to its stack's name or a channel's name to its file."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from submission.ages import parse_duration
from submission.channel import ChannelSpec
from submission.errors import RefusedError, SlipwayError
from submission.names import validate_id
from submission.reading import read_file

if TYPE_CHECKING:
    from fleet.core import Fleet


def file_or_none(argument: str) -> Path | None:
    is_file = "." in argument and os.path.isfile(argument)  # noqa: PTH113 (`Path.is_file` raises for a long name)
    return Path(argument) if is_file else None


def resolve_name(argument: str, fleet: "Fleet | None" = None) -> str:
    """Returns the stack's name for a file or a name. With `fleet`, a name's case and `-` or `_` are corrected."""
    if not (file := file_or_none(argument)):
        return fleet.find_id(argument) if fleet else argument
    content = read_file(file)
    return content.channel if isinstance(content, ChannelSpec) else content.submission_id


def resolve_file(argument: Path, platform: Path | None) -> Path:
    """Returns the path as it is or, if it does not exist and is a deployed channel's name, that channel's file."""
    if os.path.lexists(argument):
        return argument
    record = None
    with suppress(ValueError, SlipwayError):
        name = validate_id(str(argument).lower())
        from fleet import channel_file, channels
        from fleet.core import Fleet

        fleet = Fleet(platform)
        record = channels.deployed_channel(fleet, fleet.find_id(name)).record
    if record is None:
        return argument
    if file := channel_file.find_channel_file(record):
        return file
    raise RefusedError(f"The file of the channel {argument} was not found. Give its path in place of the name.")


def require_one_format(markdown: bool, as_json: bool) -> None:
    if markdown and as_json:
        raise RefusedError("--markdown and --json both write to standard output. Choose one.")


def parse_duration_option(option: str, text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise RefusedError(f"{option} is {text!r}: {error}.") from None
