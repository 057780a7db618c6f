"""Slipway's own Pulumi program, as a function, for a project folder that does not hold Slipway's source."""

from pathlib import Path
from typing import TYPE_CHECKING

import pulumi

from components.record import CHANNEL_RECORD, record_key
from components.runtime import explained, last_outputs
from components.submission import Submission, SubmissionArgs
from submission.reading import read_platform

if TYPE_CHECKING:
    from components.channels.channel import Channel
    from components.platform.stack import PlatformStack


def run() -> None:
    """The same as `__main__.py`."""
    name, config = pulumi.get_stack(), pulumi.Config()
    component = (
        channel_stack(name, config)
        or platform_stack(name, config)
        or Submission(name, SubmissionArgs.from_config(config))
    )
    for key, value in component.outputs.items():
        pulumi.export(key, value)


def channel_stack(name: str, config: pulumi.Config) -> "Channel | None":
    if not (config.get("channel") or config.get("channelShares")):
        return None
    from components.channels.channel import Channel, ChannelArgs

    return Channel(name, ChannelArgs.from_config(config))


@explained()
def platform_stack(name: str, config: pulumi.Config) -> "PlatformStack | None":
    """A stack whose config names a platform file and no submission, and that never had one, is the platform's."""
    file = config.get("platform")
    if not file or config.get("submission") or config.get_bool("fromRecord") or _has_record(name):
        return None
    from components.platform.stack import PlatformStack

    return PlatformStack(name, read_platform(Path(file)))


def _has_record(stack: str) -> bool:
    outputs = last_outputs(stack)
    return bool(outputs.get(record_key(stack, stack)) or outputs.get(CHANNEL_RECORD))
