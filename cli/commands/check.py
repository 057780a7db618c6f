"""`slipway check`: validates a submission or a channel without deploying it."""

import os
from pathlib import Path
from typing import Annotated

import typer

from cli.arguments import resolve_file
from cli.options import FileArgument, JsonOption, PlatformOption
from cli.output.console import echo_result, log
from stack_state.site import Site
from submission.channel import ChannelSpec
from submission.errors import CapacityError
from submission.plan import Plan
from submission.reading import read_file, read_platform, with_derived_fields


def check(
    file: FileArgument,
    offline: Annotated[bool, typer.Option("--offline", help="Check only the file, not the model.")] = False,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Validate a submission or channel file and run preflight. It creates nothing and downloads no weights."""
    settings = read_platform(platform)
    submission = read_file(resolve_file(file, platform), settings)
    if isinstance(submission, ChannelSpec):
        _check_channel(submission, offline, platform, as_json)
        return
    spec, warnings, findings = with_derived_fields(submission.spec, submission.submission_id), submission.warnings, []
    if not offline:
        from checks.preflight import summary_lines
        from components.planning.planner import Planner

        plan = Planner(settings, token=os.environ.get("HF_TOKEN")).plan(submission.spec, submission.submission_id)
        spec, warnings = plan.resolved_spec, (*warnings, *plan.findings.warnings)
        findings = [*summary_lines(plan), _cost_line(plan)]
    for kind, texts in (("note", submission.notes), ("warning", warnings)):
        for text in texts:
            log(f"{kind}: {text}")
    verdict = f"{spec.submission_id} is {'valid' if offline else 'ready to deploy'}."
    echo_result(spec.model_dump(mode="json"), "\n".join([*findings, verdict]), as_json)


def _cost_line(plan: Plan) -> str:
    """Says what a first deployment costs. A full platform does not make the file wrong, so it is only mentioned."""
    from fleet.preview.engine_costs import describe_cost, read_engines

    site = Site.for_stack(plan.platform, plan.submission_id, owner_id="")
    try:
        return f"Cost: {describe_cost(site, plan, None, read_engines(site))}"
    except CapacityError as error:
        return f"Cost: there is no room for it now. {error}"


def _check_channel(spec: ChannelSpec, offline: bool, platform: Path | None, as_json: bool) -> None:
    from components.channels.members import platform_warnings
    from fleet import channels
    from fleet.core import Fleet

    fleet = Fleet(platform)
    for text in platform_warnings(spec, fleet.platform) if offline else channels.validate_channel(fleet, spec):
        log(f"warning: {text}")
    verdict = f"The channel {spec.channel} is {'valid' if offline else 'ready to deploy'}."
    echo_result(spec.model_dump(mode="json"), verdict, as_json)
