"""`slipway check`: would this submission be accepted?"""

import os
from pathlib import Path
from typing import Annotated

import typer

from cli.options import JsonOption, PlatformOption, say, say_json, tell


def check(
    file: Annotated[Path, typer.Argument(metavar="FILE")],
    offline: Annotated[bool, typer.Option("--offline", help="Check the file alone, without the model.")] = False,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Validate a submission and run preflight. Nothing is created, and no weights are downloaded."""
    from submission.reading import completed, read_platform, read_submission

    settings = read_platform(platform)
    submission = read_submission(file, settings)
    spec, warnings, findings = completed(submission.spec, submission.submission_id), submission.warnings, []
    if not offline:
        from checks.preflight import describe
        from components.planning import Planner

        plan = Planner(settings, token=os.environ.get("HF_TOKEN")).plan(submission.spec, submission.submission_id)
        spec, warnings = plan.spec, (*warnings, *plan.findings.warnings)
        findings = describe(plan.model.facts, plan.reward.facts if plan.reward else None, plan.findings)
    for kind, texts in (("note", submission.notes), ("warning", warnings)):
        for text in texts:
            tell(f"{kind}: {text}")
    if as_json:
        say_json(spec.model_dump(mode="json"))
    else:
        say("\n".join([*findings, f"{spec.submission_id} is {'valid' if offline else 'ready to deploy'}."]))
