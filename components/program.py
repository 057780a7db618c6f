"""The Pulumi program: reads the stack's config, makes one component and exports its outputs."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import pulumi

from checks import preflight
from components import progress
from components.planning import Planner
from components.record import Recorded, next_api_key
from components.submission import Submission, SubmissionArgs
from storage.journal import Event
from submission.errors import RefusedError, SlipwayError
from submission.names import check_id
from submission.plan import Plan
from submission.platform import Platform
from submission.reading import read_platform, read_submission
from submission.serving import API_KEY_VARIABLE
from submission.spec import Spec
from targets.backend import current_backend, fingerprint, read_whole
from targets.local.engine_watch import note_plugins
from targets.site import Site
from targets.stack import locate


def run() -> None:
    try:
        outputs = _declare(pulumi.Config(), pulumi.get_stack())
    except SlipwayError as error:
        progress.send_error(error, "preflight")
        raise pulumi.RunError(str(error)) from None
    for name, value in outputs.items():
        pulumi.export(name, value)


def _declare(config: pulumi.Config, stack: str) -> dict[str, Any]:
    platform_file = config.get("platform")
    platform = read_platform(Path(platform_file) if platform_file else None)
    if config.get("submission") or config.get_bool("fromRecord"):
        return Submission(stack, _Run(config, stack, platform).arguments()).outputs
    if platform_file and not _last_record(stack):
        from components.platform.stack import PlatformStack

        return dict(PlatformStack(stack, platform).outputs)
    # Pulumi reads a missing stack file as empty config, and an empty program would delete everything.
    raise RefusedError(f"The stack {stack} has no submission in its config. Run `pulumi config set submission FILE`.")


class _Run:
    """One run of the program for a submission."""

    def __init__(self, config: pulumi.Config, stack: str, platform: Platform) -> None:
        try:
            check_id(stack)
        except ValueError as error:
            raise RefusedError(f"The stack's name is the submission id, and {stack} {error}.") from None
        self.config, self.stack = config, stack
        self.previous = _last_record(stack)
        self.from_record = bool(config.get_bool("fromRecord"))
        self.platform = self.previous.plan.platform if self.from_record and self.previous else platform
        self.token = _secret(config, "hfToken") or os.environ.get("HF_TOKEN")
        given_key = _secret(config, "apiKey") or os.environ.get(API_KEY_VARIABLE)
        self.api_key = next_api_key(None if self.from_record else given_key, self.previous)
        self.spec: Spec | None = None

    def arguments(self) -> SubmissionArgs:
        site = self._site()
        if not pulumi.runtime.is_dry_run():
            note_plugins(site)
        started = time.monotonic()
        try:
            plan = self._recorded_plan() if self.from_record else self._new_plan()
        except SlipwayError as error:
            if not pulumi.runtime.is_dry_run():
                self._journal_failure(site, error, time.monotonic() - started)
            raise
        if not self.previous or plan != self.previous.plan:
            self._announce(plan, site, time.monotonic() - started)
        data = {"plan": plan.model_dump(mode="json")}
        progress.send(progress.Message(kind="plan", data=data))
        active = self.config.get_bool("active") is not False
        return SubmissionArgs(Recorded(plan=plan, site=site, active=active, api_key=self.api_key), self.token)

    def _site(self) -> Site:
        # A stack that is exported to another backend keeps the name that its objects carry.
        backend = self.previous.site.backend if self.previous else fingerprint(current_backend() or "")
        if self.previous and self.previous.site.target != self.platform.target:
            Site.of(self.platform, self.stack, backend).must_stay_at(self.previous.site)
        site = locate(self.platform, self.stack, backend)
        if self.previous:
            site.must_stay_at(self.previous.site)
        return site

    def _new_plan(self) -> Plan:
        file = read_submission(Path(self.config.require("submission")), self.platform)
        for note in file.notes:
            _tell("note", note)
        for warning in file.warnings:
            _tell("warning", warning)
        previous = self.previous.plan if self.previous else None
        planner = Planner(self.platform, previous, self.token, bool(self.config.get_bool("updateSource")))
        self.spec = file.spec
        return planner.plan(file.spec, self.stack, self.api_key)

    def _recorded_plan(self) -> Plan:
        if not self.previous:
            raise RefusedError(f"{self.stack} has never been deployed, so it has no record to deploy from.")
        return self.previous.plan

    def _journal_failure(self, site: Site, error: SlipwayError, seconds: float) -> None:
        spec = {"spec": self.spec.model_dump(mode="json")} if self.spec else {}
        event = Event(kind="stage", name="preflight", ok=False, seconds=seconds, text=str(error), data=spec)
        with suppress(SlipwayError):
            journal = site.journal()
            journal.write(self.stack, event)
            about = {"model_repo": self.spec.model_repo} if self.spec and not self.previous else {}
            journal.fail(self.stack, str(error), refused=isinstance(error, RefusedError), **about)

    def _announce(self, plan: Plan, site: Site, seconds: float) -> None:
        for line in preflight.describe(plan.model.facts, plan.reward.facts if plan.reward else None, plan.findings):
            _tell("note", line)
        for warning in plan.findings.warnings:
            _tell("warning", warning)
        if pulumi.runtime.is_dry_run():
            return
        progress.send(progress.Message(kind="done", stage="preflight", text=f"{seconds:.1f} s"))
        journal = site.journal()
        journal.take(self.stack)
        journal.write(self.stack, Event(kind="plan", time=time.time() - seconds, data=plan.model_dump(mode="json")))
        journal.write(self.stack, Event(kind="stage", name="preflight", seconds=round(seconds, 2)))
        if not self.previous:
            developer = plan.spec.developer_uid or ""
            journal.set_status(self.stack, "pending", model_repo=plan.spec.model_repo, developer_uid=developer)


def _last_record(stack: str) -> Recorded | None:
    """The stack's own `record` output. Resource names depend on it, so it cannot come through a StackReference."""
    name = f"{pulumi.get_organization()}/{pulumi.get_project()}/{stack}"
    result = read_whole(lambda: pulumi.runtime.invoke("pulumi:pulumi:readStackOutputs", {"name": name}).value)
    record = pulumi.runtime.rpc.unwrap_rpc_secret(pulumi.runtime.rpc.unwrap_rpc_secret(result)["outputs"].get("record"))
    return Recorded.model_validate_json(record) if record else None


def _secret(config: pulumi.Config, key: str) -> str | None:
    """A secret's plain value, which preflight needs before any resource exists."""
    return pulumi.runtime.get_config(config.full_key(key)) or None


def _tell(kind: str, text: str) -> None:
    (pulumi.log.warn if kind == "warning" else pulumi.log.info)(text)
    progress.send(progress.Message.model_validate({"kind": kind, "text": text}))
