"""`slipway check`: would this submission be accepted?"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cli.arguments import file_of
from cli.options import JsonOption, PlatformOption, say, say_json, tell

if TYPE_CHECKING:
    from submission.channel import ChannelSpec


def check(
    file: Annotated[Path, typer.Argument(metavar="FILE")],
    offline: Annotated[bool, typer.Option("--offline", help="Check the file alone, without the model.")] = False,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Validate a submission and run preflight, or a channel. Nothing is created, and no weights are downloaded."""
    from submission.channel import ChannelSpec
    from submission.reading import read_file, read_platform, with_derived_fields

    settings = read_platform(platform)
    submission = read_file(file_of(file, platform), settings)
    if isinstance(submission, ChannelSpec):
        _check_channel(submission, offline, platform, as_json)
        return
    spec, warnings, findings = with_derived_fields(submission.spec, submission.submission_id), submission.warnings, []
    if not offline:
        from checks.preflight import summary_lines
        from components.planning.planner import Planner

        plan = Planner(settings, token=os.environ.get("HF_TOKEN")).plan(submission.spec, submission.submission_id)
        spec, warnings = plan.resolved_spec, (*warnings, *plan.findings.warnings)
        findings = summary_lines(plan.model.facts, plan.reward.facts if plan.reward else None, plan.findings)
    for kind, texts in (("note", submission.notes), ("warning", warnings)):
        for text in texts:
            tell(f"{kind}: {text}")
    if as_json:
        say_json(spec.model_dump(mode="json"))
    else:
        say("\n".join([*findings, f"{spec.submission_id} is {'valid' if offline else 'ready to deploy'}."]))


def _check_channel(spec: "ChannelSpec", offline: bool, platform: Path | None, as_json: bool) -> None:
    from components.channels.members import validate_for_platform
    from fleet import channels
    from fleet.core import Fleet

    fleet = Fleet(platform)
    for text in validate_for_platform(spec, fleet.platform) if offline else channels.validate_channel(fleet, spec):
        tell(f"warning: {text}")
    if as_json:
        say_json(spec.model_dump(mode="json"))
    else:
        say(f"The channel {spec.channel} is {'valid' if offline else 'ready to deploy'}.")
