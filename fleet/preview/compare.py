"""Compares submission files with their stacks. It reads the backend and the Hub, and writes to neither."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from checks import preflight
from components import revival
from components.admission import expired_text, stays_expired
from components.api_keys import Mode, choose_key, given_key
from components.planning import Planner
from components.prose import EmptyBackendError, NoCredentialsError
from components.record import Recorded
from components.source_facts import Sources, source_of
from fleet import capacity
from fleet.channels import with_deployed_ids
from fleet.core import Fleet, must_be_managed, must_be_no_channel
from fleet.files import File, Removed, RemovedChannel, Selection, shown
from fleet.preview import effects
from fleet.preview.channels import channels_after, compare_channel, preview_removal
from fleet.preview.result import Effect, Moved, Preview, differences
from fleet.prune import why_not_from
from fleet.state import StackState
from submission.errors import CapacityError, GatedRepoError, HiddenRepoError, RefusedError, SlipwayError, refuse
from submission.plan import Plan
from submission.reading import SubmissionFile, completed
from submission.sources import split_subfolder
from submission.spec import Spec
from submission.unexpected_errors import as_error
from targets.channels import membership
from targets.hosts import host_of
from targets.site import Site

_AT_A_TIME = 4
# For more submissions than this, one listing of the backend is quicker than asking it for each.
_FEW = 2
_NO_STATE = "The stacks could not be read without credentials, so what a merge would rebuild or restart is not known."


@dataclass
class Comparison:
    fleet: Fleet
    update_source: bool = False
    with_engine: bool = False
    # Once the backend has proved to be out of reach, it is not asked again.
    _anonymous: bool = False
    # The backend's stacks, where they have been listed.
    _existing: set[str] | None = None
    # The record that each submission would have after its `up`.
    _after: dict[str, Recorded] = field(default_factory=dict)
    _sources: Sources = field(default_factory=Sources)

    def run(self, selection: Selection) -> list[Preview]:
        try:
            _ = self.fleet.login
        except RefusedError:  # no login, or no passphrase
            self._anonymous = True
        if not self._anonymous and len(selection.files) + len(selection.removed) > _FEW:
            with suppress(SlipwayError):  # each submission then meets the fault, and reports it
                self._existing = set(self.fleet.backend.stacks())
        with ThreadPoolExecutor(_AT_A_TIME) as pool:
            files = list(pool.map(self._file, selection.files))
            self._hand_out_places(selection, files)
            channels = list(pool.map(lambda file: self._channel(file, selection), selection.channels))
            closed = list(pool.map(self._removed_channel, selection.removed_channels))
            removed = list(pool.map(self._removed, selection.removed))
        self._spare_members(selection, removed)
        return [*files, *channels, *closed, *removed]

    def _hand_out_places(self, selection: Selection, results: list[Preview]) -> None:
        sound = {r.submission_id: r for r in results if r.compared and not r.error}
        files = [file.content for file in selection.files if file.content and file.name in sound]
        try:
            refused = capacity.refusals(self.fleet, files) if files else {}
        except SlipwayError as error:
            refused = {}
            for result in sound.values():
                result.unchecked.append(f"Whether the platform has room: {error}")
        for name, text in refused.items():
            sound[name].error = CapacityError(text)
            self._after.pop(name, None)

    def _channel(self, file: File, selection: Selection) -> Preview:
        result = Preview(shown(file.path), file.name)
        assert file.channel
        try:
            refuse(result.file, [file.error] if file.error else [])
            state = self._state(result)
            gone = {each.content.submission_id for each in selection.removed}
            known = [*self._after, *gone, *(state.channel.spec.traffic if state and state.channel else ())]
            spec = file.channel.respelled(known)
            spec = with_deployed_ids(self.fleet, spec, known) if result.compared else spec
            members = {name: self._record_after(name) for name in spec.traffic if result.compared}
            compare_channel(self.fleet, result, replace(file, channel=spec), state, members)
            refuse(result.file, [f"the file of its member {name} is deleted" for name in spec.traffic if name in gone])
        except Exception as error:
            result.error = as_error(error)
        return result

    def _record_after(self, name: str) -> Recorded | None:
        if name in self._after:
            return self._after[name]
        state = self._state(Preview("", name))
        return state.record if state else None

    def _removed_channel(self, removed: RemovedChannel) -> Preview:
        result = Preview(shown(removed.path), removed.spec.channel, removed=True)
        try:
            preview_removal(result, removed, self._state(result))
        except Exception as error:
            result.error = as_error(error)
        return result

    def _spare_members(self, selection: Selection, removed: list[Preview]) -> None:
        doomed = [result for result in removed if result.effects and not result.error]
        deployed = {}
        if doomed and not self._anonymous:
            with suppress(SlipwayError):  # `prune` meets the channel itself
                states = self.fleet.backend.states(self.fleet.backend.stacks()).items()
                deployed = {name: s.channel.spec for name, s in states if isinstance(s, StackState) and s.channel}
        channels = channels_after(selection, deployed)
        for result in doomed:
            if names := sorted(name for name, spec in channels.items() if spec.has_member(result.submission_id)):
                result.error = RefusedError(
                    f"{result.submission_id} cannot be torn down: it is {membership(names)}. Take it out of there too."
                )

    def _file(self, file: File) -> Preview:
        result = Preview(shown(file.path), file.content.submission_id if file.content else "")
        if file.error or file.content is None:
            result.error = RefusedError(file.error)
            return result
        result.warnings += [*file.content.warnings, *file.content.notes]
        try:
            state = self._state(result)
            must_be_no_channel(result.submission_id, state)
            if result.compared and result.is_new and self._has_expired(result, file.content):
                return result
            if not result.compared and file.earlier:
                result.changes = differences(*(s.model_dump(mode="json") for s in (file.earlier, file.content.spec)))
            refuse(result.file, self.fleet.platform.objections(file.content.spec))
            self._compare(result, file.content.spec, state)
            if self.with_engine and result.compared:
                result.steps = self._engine_steps(result.submission_id, file.path, state)
        except Exception as cause:
            error = as_error(cause)
            # A backend that failed is not hidden by what went wrong after it.
            result.error = SlipwayError(f"{result.error}\n{error}") if result.error else error
        return result

    def _has_expired(self, result: Preview, file: SubmissionFile) -> bool:
        """The journal is asked only where the platform has such a rule, since a preview may have no right to it."""
        try:
            has_expired = self.fleet.gets_no_endpoint(None, file)
        except SlipwayError as error:
            result.unchecked.append(f"Whether it has expired: {error}")
            return False
        result.warnings += [expired_text(result.submission_id)] * has_expired
        return has_expired

    def _removed(self, removed: Removed) -> Preview:
        result = Preview(shown(removed.path), removed.content.submission_id, removed=True)
        try:
            state = self._state(result)
            if state and state.record and (reason := why_not_from(state.record, removed.versions)):
                result.kept = reason
                result.warnings.append(f"The stack is kept: {reason}.")
                return result
            unknown = [Effect("teardown", "a teardown of its endpoint and artifacts, if it is deployed")]
            result.effects = effects.teardown(state) if result.compared else unknown
            if not result.compared or (state and state.record):
                result.replaced_by = [file.name for file in removed.successors]
        except Exception as error:
            result.error = as_error(error)
        return result

    def _state(self, result: Preview) -> StackState | None:
        """Sets `result.compared` if the backend answered, whether or not it has the stack."""
        state, identifier = None, result.submission_id
        try:
            if not self._anonymous and (self._existing is None or identifier in self._existing):
                state = self.fleet.state(identifier)
        except NoCredentialsError:
            self._anonymous = True
        except EmptyBackendError:
            self._existing = set()
        except SlipwayError as error:
            result.error = SlipwayError(f"The stack could not be read: {error}")
            return None
        must_be_managed(identifier, state)
        if self._anonymous:
            result.unchecked.append(_NO_STATE)
        else:
            result.compared, result.is_new = True, not (state and state.record)
        return state

    def _compare(self, result: Preview, spec: Spec, state: StackState | None) -> None:
        before = state.record.must_be_understood() if state and state.record else None
        site = self._site(result, state)
        previous = before.plan if before else None
        active = (
            not before or before.active or (before.expired and not stays_expired(before, spec, self.fleet.platform))
        )
        place = before.site if before else site
        mode: Mode = "preview" if before else "offline"
        api_key = choose_key(None, self.fleet.platform, place, before, active=active, mode=mode)
        is_revived, expired = self._expired_plan(result)
        developer = completed(spec, result.submission_id).developer_uid
        pins = expired if expired and expired.spec.developer_uid == developer else previous
        planner = Planner(self.fleet.platform, pins, _token(), self.update_source, self._sources)
        try:
            plan = planner.plan(
                spec, result.submission_id, api_key if state or is_revived else None
            )  # hashing a key is slow
        except (GatedRepoError, HiddenRepoError) as error:
            if not (self._anonymous and self._needs_a_token(error)):
                raise
            result.unchecked.append(f"Preflight could not be run without a Hub token: {error}")
            return
        reward = plan.reward.facts if plan.reward else None
        result.findings = preflight.describe(plan.model.facts, reward, plan.findings)
        result.warnings += plan.findings.warnings
        if is_revived:
            result.warnings += self._revival_warnings(expired, plan)
        if result.compared:
            after = Recorded(plan=plan, site=site, active=active, api_key=api_key)
            self._after[result.submission_id] = after
            result.changes = effects.changed_fields(before, after)
            result.effects = effects.effects(state or StackState({}), after)
        if any(effect.kind == "endpoint" for effect in result.effects):
            result.findings += filter(None, [host_of(site).cost(place, plan, previous)])
        if before and not active and before.expired:
            result.warnings.append(expired_text(result.submission_id))
        elif not active:
            result.warnings.append(f"It is inactive, and stays so until `slipway redeploy {result.submission_id}`.")
        if before and not self.update_source:
            self._look_upstream(result, before.plan, plan)

    def _expired_plan(self, result: Preview) -> tuple[bool, Plan | None]:
        """Returns whether the stack was destroyed as expired, and the plan that it served if the journal has that."""
        if not (result.compared and result.is_new and self.fleet.platform.lifetimes.destroy_inactive):
            return False, None
        try:
            site = self.fleet.site(result.submission_id)
            if site.journal().expired_as(result.submission_id):
                return True, revival.expired_plan(site)
        except SlipwayError as error:
            result.unchecked.append(f"Which commits it served before it expired: {error}")
        return False, None

    def _revival_warnings(self, expired: Plan | None, plan: Plan) -> list[str]:
        """The job that deploys may have an API key that a preview lacks, so a missing one refuses nothing here."""
        try:
            return revival.check_revival(self.fleet.site(plan.submission_id), expired, plan, bool(given_key()))
        except RefusedError as error:
            return [str(error)]

    def _site(self, result: Preview, state: StackState | None) -> Site:
        """Refuses a move. Which machine or cluster `up` will be run against cannot be told from here."""
        site = Site.of(self.fleet.platform, result.submission_id, backend="")
        if state and state.site:
            site = site.model_copy(update={"home": state.site.home})
            site.must_stay_at(state.site)
        return site

    def _needs_a_token(self, error: GatedRepoError | HiddenRepoError) -> bool:
        """A repo that the platform may not use stays refused, since no token would help it."""
        platform = self.fleet.platform
        is_default = (
            platform.default_reward is not None and split_subfolder(platform.default_reward.repo)[0] == error.repo
        )
        is_allowed = isinstance(error, GatedRepoError) or is_default or platform.limits.allows_private(error.repo)
        return is_allowed and not _token()

    def _look_upstream(self, result: Preview, old: Plan, new: Plan) -> None:
        pins = [
            (*source_of(new.spec, artifact.role), artifact.facts.commit)
            for artifact in new.artifacts
            if source_of(old.spec, artifact.role) == source_of(new.spec, artifact.role)
        ]
        old_bases = {artifact.facts.base_commit for artifact in old.artifacts}
        for facts in (artifact.facts for artifact in new.artifacts):
            if facts.base_repo and facts.base_commit and facts.base_commit in old_bases:
                pins.append((facts.base_repo, facts.base_revision, facts.base_commit))
        pins = list(dict.fromkeys(pins))
        for source, revision, commit in pins:
            try:
                latest = self._sources.resolve(source, revision, _token())
            except SlipwayError as error:
                result.unchecked.append(f"Whether {source} has moved since it was pinned: {error}")
                continue
            if latest != commit:
                result.moved.append(Moved(source, revision, commit, latest))

    def _engine_steps(self, identifier: str, file: Path, state: StackState | None) -> list[tuple[str, str, str]]:
        """A new stack is previewed in a backend of its own, because making it in the real one would be a write."""
        with self.fleet.workspace(identifier, scratch=state is None) as workspace:
            workspace.prepare(state)
            steps = workspace.preview(workspace.config(file, self.fleet.platform_file, state, self.update_source))
        return [(op, kind.rpartition(":")[2], name) for op, kind, name in steps]


def _token() -> str | None:
    return os.environ.get("HF_TOKEN") or None
