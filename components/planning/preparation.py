"""Turns a component's arguments and the stack's last record into the record to deploy."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pulumi

from checks import preflight
from components import progress
from components.args import SubmissionArgs
from components.planning import admission, api_keys
from components.planning.planner import Planner
from components.runtime import log, new_owner_id, read_stack_outputs
from stack_state import expiry
from stack_state.events import Event
from stack_state.journal import Journal, stack_journal
from stack_state.records import CHANNEL_RECORD, SubmissionRecord, path_in_git, record_key
from stack_state.site import Site
from submission.errors import RefusedError, SlipwayError, refuse_if_any
from submission.names import validate_id
from submission.plan import Plan
from submission.platform import PLATFORM_VARIABLE, Platform
from submission.reading import read_platform, read_submission, with_derived_fields
from submission.spec import Spec
from submission.unexpected_errors import to_slipway_error
from targets import engine_watchdog
from targets.hosts import host_for


def prepare(name: str, args: SubmissionArgs) -> SubmissionRecord:
    _validate_args(name, args)
    engine_watchdog.start_watchdog()
    identifier = _submission_id(name, args)
    previous = _previous_record(identifier)
    if args.from_record and not previous:
        raise RefusedError(f"{identifier} has never been deployed, so it has no record to deploy from.")
    platform = previous.plan.platform if args.from_record and previous else _given_platform(args) or read_platform(None)
    site = _locate(platform, identifier, previous)
    if args.from_record and previous:
        record = _from_record(args, previous, site)
    else:
        origin = (args.file and path_in_git(args.file)) or (previous.origin if previous else None)
        record = _Preflight(site, previous).run(args, platform).model_copy(update={"origin": origin})
    progress.send(progress.Message(kind="plan", data={"plan": record.plan.model_dump(mode="json")}))
    return record


def _from_record(args: SubmissionArgs, previous: SubmissionRecord, site: Site) -> SubmissionRecord:
    plan = previous.plan
    if args.active and not previous.active:
        plan = _plan_redeployment(args, previous.model_copy(update={"site": site}))
    activity = _activity_fields(previous, args.active, args.expires or previous.expired)
    record = previous.model_copy(update={"site": site, "plan": plan, **activity})
    admission.admit(record, previous)
    if plan.revision != previous.plan.revision:
        for warning in plan.findings.warnings:
            log("warning", warning)
        if not pulumi.runtime.is_dry_run():
            stack_journal(site).write(Event(kind="plan", data=plan.model_dump(mode="json")))
    return record


def _plan_redeployment(args: SubmissionArgs, previous: SubmissionRecord) -> Plan:
    """Plans an inactive stack's return: with its own settings, but under today's caps and rules for API keys."""
    current = _given_platform(args)
    api_keys.check_redeploy(previous, current)
    plan = Planner(previous.plan.platform, previous.plan, hub_token(args)).redeployment()
    if current is None:
        return plan
    return plan.model_copy(update={"platform": plan.platform.model_copy(update={"capacity": current.capacity})})


def _activity_fields(previous: SubmissionRecord | None, active: bool, expired: bool) -> dict[str, Any]:
    since = previous.inactive_since if previous and not previous.active else time.time()
    return {"active": active, "inactive_since": None if active else since, "expired": expired and not active}


def hub_token(args: SubmissionArgs) -> str | None:
    return args.hf_token or os.environ.get("HF_TOKEN")


def _validate_args(name: str, args: SubmissionArgs) -> None:
    problems = [
        f"{key} is an Output, but it is needed before any resource exists: give a plain value"
        for key, value in vars(args).items()
        if isinstance(value, pulumi.Output)
    ]
    if [args.spec is not None, args.file is not None, args.from_record is True].count(True) != 1:
        problems.append("give exactly one of spec, file and from_record")
    refuse_if_any(f"The Submission {name}", problems)


def _submission_id(name: str, args: SubmissionArgs) -> str:
    identifier = args.submission_id
    if identifier is None:
        spec = read_submission(args.file).spec if args.file else args.spec
        identifier = (spec and spec.submission_id) or name
    try:
        return validate_id(identifier)
    except ValueError as error:
        whose = "stack's" if identifier == pulumi.get_stack() else "component's"
        raise RefusedError(f"The {whose} name is the submission id, and {identifier} {error}.") from None


def _previous_record(identifier: str) -> SubmissionRecord | None:
    stack = pulumi.get_stack()
    outputs = read_stack_outputs(stack)
    if text := outputs.get(record_key(stack, identifier)):
        return SubmissionRecord.read(text).require_known_format()
    if identifier == stack and CHANNEL_RECORD in outputs:
        raise RefusedError(f"{stack} is a channel's stack, which a submission would replace. Choose another id.")
    if identifier == stack and {"cluster", "namespace", "models_bucket", "rewards_bucket"} <= outputs.keys():
        raise RefusedError(f"{stack} is a platform's stack, which a submission would replace. Choose another id.")
    return None


def _given_platform(args: SubmissionArgs) -> Platform | None:
    source = args.platform or os.environ.get(PLATFORM_VARIABLE)
    return source if isinstance(source, Platform) else read_platform(Path(source)) if source else None


def _locate(platform: Platform, identifier: str, previous: SubmissionRecord | None) -> Site:
    if previous is None:
        return host_for(platform).updates.locate(platform, identifier, new_owner_id(platform, identifier))
    # A stack that was exported to another backend keeps its owner id, since its resources are labeled with it.
    # The location is compared twice: first without asking a cluster, then with the cluster's identity.
    Site.for_stack(platform, identifier, previous.site.owner_id).require_same_location(previous.site)
    site = host_for(platform).updates.locate(platform, identifier, previous.site.owner_id)
    site.require_same_location(previous.site)
    return site


class _Preflight:
    """Makes a plan, and reports the outcome to the user and the journal."""

    def __init__(self, site: Site, previous: SubmissionRecord | None) -> None:
        self.site, self.previous, self.previous_plan = site, previous, previous.plan if previous else None
        self.spec: Spec | None = None
        self.started = time.time()

    def run(self, args: SubmissionArgs, platform: Platform) -> SubmissionRecord:
        site, previous = self.site, self.previous
        with self._journaling_failure():
            self.spec = _spec_as_written(args)  # the journal gets this one if the next line raises
            self.spec = _validated_spec(args, platform)
        is_revived = previous is None and expiry.was_destroyed(journal := stack_journal(site))
        if is_revived and not args.revives and expiry.stays_destroyed(journal, self.spec, platform):
            raise expiry.expired_error(site.submission_id)
        expired = previous is not None and expiry.stays_inactive(previous, self.spec, platform)
        if expired:
            log("note", str(expiry.expired_error(site.submission_id)))
        activity = _activity_fields(previous, args.active and not expired, expired)
        with self._journaling_failure():
            mode: api_keys.KeyMode = "preview" if pulumi.runtime.is_dry_run() else "deploy"
            api_key = api_keys.choose_key(args.api_key, platform, site, previous, active=activity["active"], mode=mode)
            if is_revived:
                plan = self._plan_revival(self.spec, args, platform, api_key)
            else:
                planner = Planner(platform, self.previous_plan, hub_token(args), args.update_source)
                plan = planner.plan(self.spec, site.submission_id, api_key)
            measured = previous.measured if previous else None
            record = SubmissionRecord(plan=plan, site=site, api_key=api_key, measured=measured, **activity)
            admission.admit(record, previous)
        if plan != self.previous_plan:
            self._report_plan(plan)
        return record

    def _plan_revival(self, spec: Spec, args: SubmissionArgs, platform: Platform, api_key: str | None) -> Plan:
        site, expired = self.site, expiry.last_served_plan(self.site)
        developer = with_derived_fields(spec, site.submission_id).developer_uid
        pinned = expired if expired and expired.spec.developer_uid == developer else None
        plan = Planner(platform, pinned, hub_token(args), args.update_source).plan(spec, site.submission_id, api_key)
        for warning in expiry.validate_revival(site, expired, plan, bool(api_keys.given_key(args.api_key))):
            log("warning", warning)
        return plan

    @contextmanager
    def _journaling_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as cause:
            error = to_slipway_error(cause)
            if not pulumi.runtime.is_dry_run():
                data = {"spec": self.spec.model_dump(mode="json")} if self.spec else {}
                identifier = self.site.submission_id
                new_spec = with_derived_fields(self.spec, identifier) if self.spec and not self.previous else None
                with suppress(SlipwayError):
                    journal = stack_journal(self.site)
                    journal.write(self._stage_event(ok=False, text=str(error), data=data))
                    journal.record_failure(error, new_spec)
            raise error from None

    def _report_plan(self, plan: Plan) -> None:
        for line in preflight.summary_lines(plan):
            log("note", line)
        for warning in plan.findings.warnings:
            log("warning", warning)
        if pulumi.runtime.is_dry_run():
            return
        stage, journal = self._stage_event(), stack_journal(self.site)
        progress.send(progress.Message(kind="done", stage=stage.name, text=f"{stage.seconds:.1f} s"))
        Journal.at(self.site).reserve_id(plan.submission_id)
        journal.write(Event(kind="plan", time=self.started, data=plan.model_dump(mode="json")))
        journal.write(stage)
        if not self.previous_plan:
            journal.record_first_update(plan.spec)

    def _stage_event(self, **more: Any) -> Event:
        return Event(kind="stage", name="preflight", seconds=round(time.time() - self.started, 2), **more)


def _spec_as_written(args: SubmissionArgs) -> Spec | None:
    """Reads the spec without the platform's limits, so that the journal can name a refused one's developer."""
    with suppress(RefusedError):
        return read_submission(args.file).spec if args.file else args.spec
    return None


def _validated_spec(args: SubmissionArgs, platform: Platform) -> Spec:
    if args.spec:
        refuse_if_any(args.spec.model_repo, platform.problems_with(args.spec))
        return args.spec
    assert args.file
    file = read_submission(args.file, platform)
    for note in file.notes:
        log("note", note)
    for warning in file.warnings:
        log("warning", warning)
    return file.spec
