"""Slipway's own Pulumi program. It declares one channel, platform or submission, according to the stack's config."""

from pathlib import Path
from typing import Any

import pulumi

from components.runtime import read_stack_outputs, without_traceback
from components.submission import Submission, SubmissionArgs
from stack_state.records import CHANNEL_RECORD, record_key
from submission.reading import read_platform


def run() -> None:
    for key, value in _declare_component(pulumi.get_stack(), pulumi.Config()).items():
        pulumi.export(key, value)


@without_traceback()
def _declare_component(name: str, config: pulumi.Config) -> dict[str, Any]:
    """Declares the stack's one component, and returns its outputs."""
    if config.get("channel") or config.get("channelShares"):
        from components.channels.channel import Channel, ChannelArgs

        return Channel(name, ChannelArgs.from_config(config)).outputs
    # A stack is the platform's if its config names only a platform file, and it has never had a record.
    file = config.get("platform")
    if file and not (config.get("submission") or config.get_bool("fromRecord") or _has_record(name)):
        from components.platform.stack import PlatformStack

        return PlatformStack(name, read_platform(Path(file))).outputs
    return Submission(name, SubmissionArgs.from_config(config)).outputs


def _has_record(stack: str) -> bool:
    outputs = read_stack_outputs(stack)
    return bool(outputs.get(record_key(stack, stack)) or outputs.get(CHANNEL_RECORD))
