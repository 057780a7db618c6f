"""From a component's arguments and the stack's last record to what it deploys. It runs before any resource exists."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pulumi

from checks import preflight
from components import admission, api_keys, progress, revival
from components.args import SubmissionArgs
from components.planning import Planner
from components.record import CHANNEL_RECORD, Recorded, path_in_git, read_record, record_key
from components.runtime import last_outputs, stack_mark, tell
from storage.journal import Event, about_spec
from submission.errors import RefusedError, SlipwayError, refuse
from submission.names import check_id
from submission.plan import Plan
from submission.platform import PLATFORM_VARIABLE, Platform
from submission.reading import completed, read_platform, read_submission
from submission.spec import Spec
from submission.unexpected_errors import as_error
from targets import engine_watch
from targets.hosts import host_of
from targets.site import Site


def prepare(name: str, args: SubmissionArgs) -> Recorded:
    _must_be_usable(name, args)
    engine_watch.watch()
    identifier = _identifier(name, args)
    previous = _previous(identifier)
    if args.from_record and not previous:
        raise RefusedError(f"{identifier} has never been deployed, so it has no record to deploy from.")
    platform = previous.plan.platform if args.from_record and previous else _platform(args)
    site = _site(platform, identifier, previous)
    if args.from_record and previous:
        recorded = _from_record(args, previous, site)
    else:
        origin = (args.file and path_in_git(args.file)) or (previous.origin if previous else None)
        recorded = _Preflight(site, previous).run(args, platform).model_copy(update={"origin": origin})
    progress.send(progress.Message(kind="plan", data={"plan": recorded.plan.model_dump(mode="json")}))
    return recorded


def _from_record(args: SubmissionArgs, previous: Recorded, site: Site) -> Recorded:
    plan = previous.plan
    if args.active and not previous.active:
        plan = _plan_redeployment(args, previous.model_copy(update={"site": site}))
    state = _state(previous, args.active, args.expires or previous.expired)
    recorded = previous.model_copy(update={"site": site, "plan": plan, **state})
    admission.must_be_admitted(recorded, previous)
    _must_be_possible(site, plan, previous.plan, args.active)
    admission.reserve_place(recorded, previous)
    if plan.revision != previous.plan.revision:
        for warning in plan.findings.warnings:
            tell("warning", warning)
        if not pulumi.runtime.is_dry_run():
            site.journal().write(plan.submission_id, Event(kind="plan", data=plan.model_dump(mode="json")))
    return recorded


def _plan_redeployment(args: SubmissionArgs, previous: Recorded) -> Plan:
    """An inactive stack comes back with its own settings, but under today's caps and rules for API keys."""
    current = _platform(args) if _platform_source(args) else None
    api_keys.check_redeploy(previous, current)
    plan = Planner(previous.plan.platform, previous.plan, hub_token(args)).redeployment()
    if current is None:
        return plan
    return plan.model_copy(update={"platform": plan.platform.model_copy(update={"capacity": current.capacity})})


def _state(previous: Recorded | None, active: bool, expired: bool) -> dict[str, Any]:
    since = previous.inactive_since if previous and not previous.active else time.time()
    return {"active": active, "inactive_since": None if active else since, "expired": expired and not active}


def hub_token(args: SubmissionArgs) -> str | None:
    return args.hf_token or os.environ.get("HF_TOKEN")


def _must_be_usable(name: str, args: SubmissionArgs) -> None:
    problems = [
        f"{key} is an Output, but it is needed before any resource exists: give a plain value"
        for key, value in vars(args).items()
        if isinstance(value, pulumi.Output)
    ]
    if [args.spec is not None, args.file is not None, args.from_record is True].count(True) != 1:
        problems.append("give exactly one of spec, file and from_record")
    refuse(f"The Submission {name}", problems)


def _must_be_possible(site: Site, plan: Plan, previous: Plan | None, active: bool) -> None:
    host_of(site).must_allow_update(site, plan, previous, active, pulumi.runtime.is_dry_run())


def _identifier(name: str, args: SubmissionArgs) -> str:
    identifier = args.submission_id
    if identifier is None:
        spec = read_submission(args.file).spec if args.file else args.spec
        identifier = (spec and spec.submission_id) or name
    try:
        return check_id(identifier)
    except ValueError as error:
        whose = "stack's" if identifier == pulumi.get_stack() else "component's"
        raise RefusedError(f"The {whose} name is the submission id, and {identifier} {error}.") from None


def _previous(identifier: str) -> Recorded | None:
    stack = pulumi.get_stack()
    outputs = last_outputs(stack)
    if record := outputs.get(record_key(stack, identifier)):
        return read_record(record).must_be_understood()
    if identifier == stack and CHANNEL_RECORD in outputs:
        raise RefusedError(f"{stack} is a channel's stack, which a submission would replace. Choose another id.")
    if identifier == stack and {"cluster", "namespace", "models_bucket", "rewards_bucket"} <= outputs.keys():
        raise RefusedError(f"{stack} is a platform's stack, which a submission would replace. Choose another id.")
    return None


def _platform_source(args: SubmissionArgs) -> Platform | Path | str | None:
    return args.platform or os.environ.get(PLATFORM_VARIABLE)


def _platform(args: SubmissionArgs) -> Platform:
    source = _platform_source(args)
    return source if isinstance(source, Platform) else read_platform(Path(source) if source else None)


def _site(platform: Platform, identifier: str, previous: Recorded | None) -> Site:
    if previous is None:
        return host_of(platform).locate(platform, identifier, stack_mark(platform, identifier))
    # A stack that is exported to another backend keeps the mark that its things carry.
    Site.of(platform, identifier, previous.site.backend).must_stay_at(previous.site)
    site = host_of(platform).locate(platform, identifier, previous.site.backend)
    site.must_stay_at(previous.site)
    return site


class _Preflight:
    """Makes a plan, and tells the user and the journal how that went."""

    def __init__(self, site: Site, previous: Recorded | None) -> None:
        self.site, self.record, self.previous = site, previous, previous.plan if previous else None
        self.spec: Spec | None = None
        self.started = time.time()

    def run(self, args: SubmissionArgs, platform: Platform) -> Recorded:
        site, before = self.site, self.record
        with self._journaling_failure():
            self.spec = _spec_as_written(args)
            self.spec = _spec(args, platform)
        is_revived = before is None and bool(site.journal().expired_as(site.submission_id))
        if is_revived and not args.revives:
            admission.must_not_have_expired(site, self.spec, platform)
        expired = before is not None and admission.stays_expired(before, self.spec, platform)
        if expired:
            tell("note", admission.expired_text(site.submission_id))
        state = _state(before, args.active and not expired, expired)
        with self._journaling_failure():
            mode: api_keys.Mode = "preview" if pulumi.runtime.is_dry_run() else "deploy"
            api_key = api_keys.choose_key(args.api_key, platform, site, before, active=state["active"], mode=mode)
            if is_revived:
                plan = self._plan_revival(self.spec, args, platform, api_key)
            else:
                planner = Planner(platform, self.previous, hub_token(args), args.update_source)
                plan = planner.plan(self.spec, site.submission_id, api_key)
            measured = before.measured if before else None
            recorded = Recorded(plan=plan, site=site, api_key=api_key, measured=measured, **state)
            admission.must_be_admitted(recorded, before)
            _must_be_possible(site, plan, self.previous, recorded.active)
            admission.reserve_place(recorded, before)
        if plan != self.previous:
            self._announce(plan)
        return recorded

    def _plan_revival(self, spec: Spec, args: SubmissionArgs, platform: Platform, api_key: str | None) -> Plan:
        site, expired = self.site, revival.expired_plan(self.site)
        developer = completed(spec, site.submission_id).developer_uid
        pinned = expired if expired and expired.spec.developer_uid == developer else None
        plan = Planner(platform, pinned, hub_token(args), args.update_source).plan(spec, site.submission_id, api_key)
        for warning in revival.check_revival(site, expired, plan, bool(api_keys.given_key(args.api_key))):
            tell("warning", warning)
        return plan

    @contextmanager
    def _journaling_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as cause:
            error = as_error(cause)
            if not pulumi.runtime.is_dry_run():
                data = {"spec": self.spec.model_dump(mode="json")} if self.spec else {}
                identifier = self.site.submission_id
                about = about_spec(completed(self.spec, identifier)) if self.spec and not self.previous else {}
                with suppress(SlipwayError):
                    journal = self.site.journal()
                    journal.write(identifier, self._stage(ok=False, text=str(error), data=data))
                    journal.fail(
                        identifier, str(error), refused=isinstance(error, RefusedError), code=error.code, **about
                    )
            raise error from None

    def _announce(self, plan: Plan) -> None:
        for line in preflight.describe(plan.model.facts, plan.reward.facts if plan.reward else None, plan.findings):
            tell("note", line)
        for warning in plan.findings.warnings:
            tell("warning", warning)
        if pulumi.runtime.is_dry_run():
            return
        stage, journal, identifier = self._stage(), self.site.journal(), plan.submission_id
        progress.send(progress.Message(kind="done", stage=stage.name, text=f"{stage.seconds:.1f} s"))
        journal.take(identifier)
        journal.write(identifier, Event(kind="plan", time=self.started, data=plan.model_dump(mode="json")))
        journal.write(identifier, stage)
        if not self.previous:
            journal.begin(identifier, plan.spec)

    def _stage(self, **more: Any) -> Event:
        return Event(kind="stage", name="preflight", seconds=round(time.time() - self.started, 2), **more)


def _spec_as_written(args: SubmissionArgs) -> Spec | None:
    """The spec before the platform's limits are applied, so that the journal knows whose submission they refuse."""
    with suppress(RefusedError):
        return read_submission(args.file).spec if args.file else args.spec
    return None


def _spec(args: SubmissionArgs, platform: Platform) -> Spec:
    if args.spec:
        refuse(args.spec.model_repo, platform.objections(args.spec))
        return args.spec
    assert args.file
    file = read_submission(args.file, platform)
    for note in file.notes:
        tell("note", note)
    for warning in file.warnings:
        tell("warning", warning)
    return file.spec
