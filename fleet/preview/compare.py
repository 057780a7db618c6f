"""Compares submission files with their stacks. It reads the backend and the Hub, and writes to neither."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from checks import preflight
from components.planning.api_keys import KeyMode, choose_key, given_key
from components.planning.planner import Planner
from components.planning.source_facts import SourceCache, source_and_revision
from components.pulumi_errors import EmptyBackendError, NoCredentialsError
from fleet import capacity
from fleet.changes.selection import RemovedChannel, RemovedSubmission, SelectedFile, Selection, display_path
from fleet.channels import with_deployed_ids
from fleet.core import Fleet, require_managed, require_not_channel
from fleet.expiry import stays_without_endpoint
from fleet.preview import effects
from fleet.preview.channels import compare_channel, rollback_warning
from fleet.preview.engine_costs import describe_cost, read_artifacts, read_engines
from fleet.preview.result import Effect, OutdatedPin, Preview, differences
from fleet.prune import origin_mismatch
from stack_state import expiry
from stack_state.journal import stack_journal
from stack_state.records import SubmissionRecord
from stack_state.site import Site
from stack_state.snapshot import StackSnapshot
from submission.errors import CapacityError, GatedRepoError, HiddenRepoError, RefusedError, SlipwayError, refuse_if_any
from submission.plan import ArtifactPlan, Plan
from submission.reading import SubmissionFile, with_derived_fields
from submission.sources import split_subfolder
from submission.spec import Spec
from submission.unexpected_errors import to_slipway_error
from targets.channels import describe_membership

_THREADS = 4
# For more submissions than this, one listing of the backend is quicker than asking it for each.
_MAX_SEPARATE_READS = 2
_NO_STATE = "The stacks could not be read without credentials, so what a merge would rebuild or restart is not known."


@dataclass
class Previewer:
    fleet: Fleet
    update_source: bool = False
    with_engine: bool = False
    # Once this is set, the backend is not asked again.
    _has_no_credentials: bool = False
    # The backend's stacks, if they have been listed.
    _existing: set[str] | None = None
    # The record that each submission would have after its `up`.
    _after: dict[str, SubmissionRecord] = field(default_factory=dict)
    # The site, the new plan and the serving plan of each submission whose `up` would take or keep an engine.
    _engine_users: dict[str, tuple[Site, Plan, Plan | None]] = field(default_factory=dict)
    _hub_token: str | None = field(default_factory=lambda: os.environ.get("HF_TOKEN") or None, repr=False)
    _sources: SourceCache = field(default_factory=SourceCache)

    def run(self, selection: Selection) -> list[Preview]:
        try:
            _ = self.fleet.login  # raises if there is no login, or no passphrase
        except RefusedError:
            self._has_no_credentials = True
        if not self._has_no_credentials and len(selection.files) + len(selection.removed) > _MAX_SEPARATE_READS:
            with suppress(SlipwayError):  # each submission then hits the same error, and reports it
                self._existing = set(self.fleet.backend.stacks())
        with ThreadPoolExecutor(_THREADS) as pool:
            files = list(pool.map(self._preview_file, selection.files))
            self._apply_caps(selection, files)
            self._add_costs(files)
            channels = list(pool.map(lambda file: self._preview_channel(file, selection), selection.channels))
            removed_channels = list(pool.map(self._preview_removed_channel, selection.removed_channels))
            removed = list(pool.map(self._preview_removed, selection.removed))
        self._check_member_teardowns(selection, removed)
        return [*files, *channels, *removed_channels, *removed]

    def _apply_caps(self, selection: Selection, results: list[Preview]) -> None:
        valid = {r.submission_id: r for r in results if r.compared and not r.error}
        files = [file.content for file in selection.files if file.content and file.name in valid]
        try:
            refused = capacity.capacity_refusals(self.fleet, files) if files else {}
        except SlipwayError as error:
            refused = {}
            for result in valid.values():
                result.unchecked.append(f"Whether the platform has room: {error}")
        for name, text in refused.items():
            valid[name].error = CapacityError(text)
            self._after.pop(name, None)

    def _add_costs(self, results: list[Preview]) -> None:
        """Goes through the files in order, so that the second to need an engine joins the one that the first starts."""
        users = [result for result in results if result.submission_id in self._engine_users and not result.error]
        known = read_engines(self.fleet.site("")) if users and not self._has_no_credentials else None
        for result in users:
            try:
                result.cost = describe_cost(*self._engine_users[result.submission_id], known)
            except CapacityError as error:
                result.error = error
                self._after.pop(result.submission_id, None)

    def _preview_channel(self, file: SelectedFile, selection: Selection) -> Preview:
        result = Preview(display_path(file.path), file.name)
        assert file.channel
        try:
            refuse_if_any(result.file, [file.error] if file.error else [])
            state = self._read_state(result)
            gone = {each.content.submission_id for each in selection.removed}
            known = [*self._after, *gone, *(state.channel.spec.traffic if state and state.channel else ())]
            spec = file.channel.with_spellings(known)
            spec = with_deployed_ids(self.fleet, spec, known) if result.compared else spec
            members = {name: self._record_after(name) for name in spec.traffic if result.compared}
            compare_channel(self.fleet, result, spec, file.earlier_channel, state, members)
            refuse_if_any(
                result.file, [f"the file of its member {name} is deleted" for name in spec.traffic if name in gone]
            )
        except Exception as error:
            result.error = to_slipway_error(error)
        return result

    def _record_after(self, name: str) -> SubmissionRecord | None:
        if name in self._after:
            return self._after[name]
        state = self._read_state(Preview("", name))
        return state.record if state else None

    def _preview_removed_channel(self, removed: RemovedChannel) -> Preview:
        result = Preview(display_path(removed.path), removed.spec.channel, removed=True)
        try:
            state = self._read_state(result)
            record = state.channel if state else None
            if record and (reason := removed.origin_mismatch(record.origin, record.spec)):
                result.kept = reason
                result.warnings.append(f"The stack is kept: {reason}.")
            elif record or not result.compared:
                result.shares = ((record.spec if record else removed.spec).traffic, {})
                result.effects = [Effect("teardown", "a teardown of the channel's address; its members stay")]
        except Exception as error:
            result.error = to_slipway_error(error)
        return result

    def _check_member_teardowns(self, selection: Selection, removed: list[Preview]) -> None:
        """Refuses the teardown of a channel's member, and warns if a former member is kept for a rollback."""
        to_remove = [result for result in removed if result.effects and not result.error]
        deployed = {}
        if to_remove and not self._has_no_credentials:
            with suppress(SlipwayError):  # `prune` itself still refuses to tear down a member
                states = self.fleet.backend.states(self.fleet.backend.stacks()).items()
                deployed = {name: s.channel for name, s in states if isinstance(s, StackSnapshot) and s.channel}
        # A merge changes and removes its channels before it tears any submission down.
        gone = {each.spec.channel for each in selection.removed_channels}
        written = {file.channel.channel: file.channel for file in selection.channels if file.channel}
        staying = {name: record for name, record in deployed.items() if name not in gone}
        channels = {name: record.spec for name, record in staying.items()} | written
        for result in to_remove:
            if names := sorted(name for name, spec in channels.items() if spec.has_member(result.submission_id)):
                result.error = RefusedError(
                    f"{result.submission_id} cannot be torn down: it is {describe_membership(names)}. "
                    "Take it out of there too."
                )
            else:
                for name, record in staying.items():
                    if warning := rollback_warning(record, channels[name], result.submission_id):
                        result.warnings.append(warning)

    def _preview_file(self, file: SelectedFile) -> Preview:
        result = Preview(display_path(file.path), file.content.submission_id if file.content else "")
        if file.error or file.content is None:
            result.error = RefusedError(file.error)
            return result
        result.warnings += [*file.content.warnings, *file.content.notes]
        try:
            state = self._read_state(result)
            require_not_channel(result.submission_id, state)
            if result.compared and result.is_new and self._warn_if_expired(result, file.content):
                return result
            if not result.compared and file.earlier:
                result.changes = differences(*(s.model_dump(mode="json") for s in (file.earlier, file.content.spec)))
            refuse_if_any(result.file, self.fleet.platform.problems_with(file.content.spec))
            self._compare(result, file.content.spec, state)
            if self.with_engine and result.compared:
                result.steps = self._engine_steps(result.submission_id, file.path, state)
        except Exception as cause:
            error = to_slipway_error(cause)
            # An earlier error from reading the backend is kept, and comes first.
            result.error = SlipwayError(f"{result.error}\n{error}") if result.error else error
        return result

    def _warn_if_expired(self, result: Preview, file: SubmissionFile) -> bool:
        """Returns True if it warned. A preview may lack access to the journal, so that is read only if needed."""
        try:
            has_expired = stays_without_endpoint(self.fleet, None, file)
        except SlipwayError as error:
            result.unchecked.append(f"Whether it has expired: {error}")
            return False
        result.warnings += [str(expiry.expired_error(result.submission_id))] * has_expired
        return has_expired

    def _preview_removed(self, removed: RemovedSubmission) -> Preview:
        result = Preview(display_path(removed.path), removed.content.submission_id, removed=True)
        try:
            state = self._read_state(result)
            if state and state.record and (reason := origin_mismatch(state.record, removed.versions)):
                result.kept = reason
                result.warnings.append(f"The stack is kept: {reason}.")
                return result
            unknown = [Effect("teardown", "a teardown of its endpoint and artifacts, if it is deployed")]
            result.effects = effects.teardown_effects(state) if result.compared else unknown
            if not result.compared or (state and state.record):
                result.replaced_by = [file.name for file in removed.successors]
        except Exception as error:
            result.error = to_slipway_error(error)
        return result

    def _read_state(self, result: Preview) -> StackSnapshot | None:
        """Reads the stack, and sets `result.compared` if the backend answered, whether or not it has the stack."""
        state, identifier = None, result.submission_id
        try:
            if not self._has_no_credentials and (self._existing is None or identifier in self._existing):
                state = self.fleet.state(identifier)
        except NoCredentialsError:
            self._has_no_credentials = True
        except EmptyBackendError:
            self._existing = set()
        except SlipwayError as error:
            result.error = SlipwayError(f"The stack could not be read: {error}")
            return None
        require_managed(identifier, state)
        if self._has_no_credentials:
            result.unchecked.append(_NO_STATE)
        else:
            result.compared, result.is_new = True, not (state and state.record)
        return state

    def _compare(self, result: Preview, spec: Spec, state: StackSnapshot | None) -> None:
        before = state.record.require_known_format() if state and state.record else None
        site = self._site(result, state)
        previous = before.plan if before else None
        active = before is None or before.active
        if before and not active and before.expired:  # a changed file ends an expiry
            active = not expiry.stays_inactive(before, spec, self.fleet.platform)
        deployed_site = before.site if before else site
        mode: KeyMode = "preview" if before else "offline"
        api_key = choose_key(None, self.fleet.platform, deployed_site, before, active=active, mode=mode)
        is_revived, expired = self._expired_plan(result, spec)
        developer = with_derived_fields(spec, result.submission_id).developer_uid
        pinned_plan = expired if expired and expired.spec.developer_uid == developer else previous
        planner = Planner(self.fleet.platform, pinned_plan, self._hub_token, self.update_source, self._sources)
        try:
            # Hashing a key is slow, and a new stack has no earlier key to compare with.
            plan = planner.plan(spec, result.submission_id, api_key if state or is_revived else None)
        except (GatedRepoError, HiddenRepoError) as error:
            if not (self._has_no_credentials and self._needs_a_token(error)):
                raise
            result.unchecked.append(f"Preflight could not be run without a Hub token: {error}")
            return
        result.findings = preflight.summary_lines(plan)
        result.warnings += plan.findings.warnings
        if is_revived:
            result.warnings += self._revival_warnings(expired, plan)
        if result.compared:
            after = SubmissionRecord(plan=plan, site=site, active=active, api_key=api_key)
            self._after[result.submission_id] = after
            result.changes = effects.changed_fields(before, after)
            result.effects = effects.update_effects(state or StackSnapshot({}), after, self._is_stored)
        if active and plan.engine and result.may_change:
            self._engine_users[result.submission_id] = (
                deployed_site,
                plan,
                previous if before and before.active else None,
            )
        if before and not active and before.expired:
            result.warnings.append(str(expiry.expired_error(result.submission_id)))
        elif not active:
            result.warnings.append(f"It is inactive, and stays so until `slipway redeploy {result.submission_id}`.")
        if before and not self.update_source:
            self._find_outdated_pins(result, before.plan, plan)

    def _is_stored(self, artifact: ArtifactPlan) -> bool:
        """Returns whether another stack has built the artifact, as far as that can be learnt."""
        return artifact.is_shared and artifact.digest in self._sources.call(
            read_artifacts, self.fleet.site(""), artifact.role
        )

    def _expired_plan(self, result: Preview, spec: Spec) -> tuple[bool, Plan | None]:
        """Returns whether the stack was destroyed as expired, and the plan that it served if the journal has that."""
        ages = self.fleet.platform.lifetimes.shortened_by(spec.lifetimes)
        if not (result.compared and result.is_new and ages.destroy_inactive):
            return False, None
        try:
            site = self.fleet.site(result.submission_id)
            if expiry.was_destroyed(stack_journal(site)):
                return True, expiry.last_served_plan(site)
        except SlipwayError as error:
            result.unchecked.append(f"Which commits it served before it expired: {error}")
        return False, None

    def _revival_warnings(self, expired: Plan | None, plan: Plan) -> list[str]:
        """Turns a missing API key into a warning, since the job that deploys may have one that a preview lacks."""
        try:
            return expiry.validate_revival(self.fleet.site(plan.submission_id), expired, plan, bool(given_key()))
        except RefusedError as error:
            return [str(error)]

    def _site(self, result: Preview, state: StackSnapshot | None) -> Site:
        """Returns the site after `up`, and refuses a move. The machine and cluster are taken to be unchanged."""
        site = Site.for_stack(self.fleet.platform, result.submission_id, owner_id="")
        if state and state.site:
            site = site.model_copy(update={"home": state.site.home})
            site.require_same_location(state.site)
        return site

    def _needs_a_token(self, error: GatedRepoError | HiddenRepoError) -> bool:
        """Returns True if a Hub token could open the repo. It cannot help with one that the platform does not allow."""
        platform = self.fleet.platform
        reward = platform.default_reward
        is_default = reward is not None and split_subfolder(reward.repo)[0] == error.repo
        is_allowed = isinstance(error, GatedRepoError) or is_default or platform.limits.allows_private(error.repo)
        return is_allowed and not self._hub_token

    def _find_outdated_pins(self, result: Preview, old: Plan, new: Plan) -> None:
        pins = [
            (*source_and_revision(new.spec, artifact.role), artifact.facts.commit)
            for artifact in new.artifacts
            if source_and_revision(old.spec, artifact.role) == source_and_revision(new.spec, artifact.role)
        ]
        old_bases = {artifact.facts.base_commit for artifact in old.artifacts}
        for facts in (artifact.facts for artifact in new.artifacts):
            if facts.base_repo and facts.base_commit and facts.base_commit in old_bases:
                pins.append((facts.base_repo, facts.base_revision, facts.base_commit))
        pins = list(dict.fromkeys(pins))
        for source, revision, commit in pins:
            try:
                latest = self._sources.resolve(source, revision, self._hub_token)
            except SlipwayError as error:
                result.unchecked.append(f"Whether {source} has moved since it was pinned: {error}")
                continue
            if latest != commit:
                result.moved.append(OutdatedPin(source, revision, commit, latest))

    def _engine_steps(self, identifier: str, file: Path, state: StackSnapshot | None) -> list[tuple[str, str, str]]:
        """Runs `pulumi preview`. A new stack gets a temporary backend, so that the real one is not written to."""
        with self.fleet.workspace(identifier, scratch=state is None) as workspace:
            workspace.prepare(state)
            config = workspace.config_for_file(file, self.fleet.platform_file, state, self.update_source)
            steps = workspace.preview(config)
        return [(op, kind.rpartition(":")[2], name) for op, kind, name in steps]
