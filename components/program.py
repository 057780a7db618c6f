"""Slipway's own Pulumi program. It declares one channel, platform or submission, according to the stack's config."""

from pathlib import Path
from typing import TYPE_CHECKING

import pulumi

from components.runtime import read_stack_outputs, without_traceback
from components.submission import Submission, SubmissionArgs
from stack_state.records import CHANNEL_RECORD, record_key
from submission.reading import read_platform

if TYPE_CHECKING:
    from components.channels.channel import Channel
    from components.platform.stack import PlatformStack


def run() -> None:
    name, config = pulumi.get_stack(), pulumi.Config()
    component = (
        _channel(name, config) or _platform(name, config) or Submission(name, SubmissionArgs.from_config(config))
    )
    for key, value in component.outputs.items():
        pulumi.export(key, value)


def _channel(name: str, config: pulumi.Config) -> "Channel | None":
    if not (config.get("channel") or config.get("channelShares")):
        return None
    from components.channels.channel import Channel, ChannelArgs

    return Channel(name, ChannelArgs.from_config(config))


@without_traceback()
def _platform(name: str, config: pulumi.Config) -> "PlatformStack | None":
    """A stack is the platform's if its config names only a platform file, and it has never had a record."""
    file = config.get("platform")
    if not file or config.get("submission") or config.get_bool("fromRecord") or _has_record(name):
        return None
    from components.platform.stack import PlatformStack

    return PlatformStack(name, read_platform(Path(file)))


def _has_record(stack: str) -> bool:
    outputs = read_stack_outputs(stack)
    return bool(outputs.get(record_key(stack, stack)) or outputs.get(CHANNEL_RECORD))
