"""Arguments that may be given in two ways: a stack by its file, and a channel's file by its name."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from submission.errors import RefusedError, SlipwayError

if TYPE_CHECKING:
    from fleet.core import Fleet


def is_file(argument: str) -> bool:
    return "." in argument and os.path.isfile(argument)  # noqa: PTH113 (it takes any length)


def name_of(argument: str, fleet: "Fleet | None" = None) -> str:
    """The name in a submission's or channel's file. Other text is a name, which `fleet` finds in any spelling."""
    if not is_file(argument):
        return fleet.find_id(argument) if fleet else argument
    from submission.channel import ChannelSpec
    from submission.reading import read_file

    found = read_file(Path(argument))
    return found.channel if isinstance(found, ChannelSpec) else found.submission_id


def file_of(argument: Path, platform: Path | None) -> Path:
    """A path that does not exist, and is a deployed channel's name, stands for that channel's file."""
    if os.path.lexists(argument):
        return argument
    from submission.names import validate_id

    record = None
    with suppress(ValueError, SlipwayError):
        name = validate_id(str(argument).lower())
        from fleet import channels
        from fleet.core import Fleet

        fleet = Fleet(platform)
        record = channels.deployed_channel(fleet, fleet.find_id(name)).record
    if record is None:
        return argument
    if file := channels.find_channel_file(record):
        return file
    raise RefusedError(f"The file of the channel {argument} is not here. Give its path in place of the name.")


def seconds_in(option: str, age: str) -> float:
    from submission.settings.lifetimes import parse_duration

    try:
        return parse_duration(age)
    except ValueError as error:
        raise RefusedError(f"{option} is {age!r}: {error}.") from None
