"""Compares submission files with their stacks. It reads the backend and the Hub, and writes to neither."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from checks import preflight
from cli.fleet import Fleet
from cli.preview import effects
from cli.preview.files import File, Removed, Selection, shown
from cli.preview.result import Effect, Moved, Preview, differences
from cli.state import StackState
from components.planning import Planner, source_of
from components.record import Recorded, next_api_key
from submission.errors import RefusedError, SlipwayError, refuse
from submission.plan import Plan
from submission.reading import completed
from submission.serving import API_KEY_VARIABLE
from submission.spec import Spec
from targets.site import Site

_AT_A_TIME = 4
_NO_STATE = "The stacks could not be read without credentials, so what a merge would rebuild or restart is not known."
# How Pulumi says that it has no credentials at all, as against ones that were turned down: for S3 by each version of
# the AWS SDK, and for its own service.
_NO_CREDENTIALS = re.compile("NoCredentialProviders|no EC2 IMDS role found|PULUMI_ACCESS_TOKEN must be set")
# Pulumi marks a backend on finding it empty, which read-only credentials cannot do.
_EMPTY_BACKEND = 'write ".pulumi/meta.yaml"'


@dataclass
class Comparison:
    fleet: Fleet
    update_source: bool = False
    with_engine: bool = False
    # Once the backend has proved to be out of reach, it is not asked again.
    _anonymous: bool = False

    def run(self, selection: Selection) -> list[Preview]:
        try:
            _ = self.fleet.login
        except RefusedError:  # no login, or no passphrase
            self._anonymous = True
        with ThreadPoolExecutor(_AT_A_TIME) as pool:
            return [*pool.map(self._file, selection.files), *pool.map(self._removed, selection.removed)]

    def _file(self, file: File) -> Preview:
        result = Preview(shown(file.path), file.content.submission_id if file.content else "")
        if file.error or file.content is None:
            result.error = RefusedError(file.error)
            return result
        result.warnings += [*file.content.warnings, *file.content.notes]
        try:
            state = self._state(result)
            if not result.compared and file.earlier:
                result.changes = differences(*(s.model_dump(mode="json") for s in (file.earlier, file.content.spec)))
            refuse(result.file, self.fleet.platform.objections(file.content.spec))
            self._compare(result, file.content.spec, state)
            if self.with_engine and result.compared:
                result.steps = self._engine_steps(result.submission_id, file.path, state)
        except (SlipwayError, OSError) as error:
            # A backend that failed is not hidden by what went wrong after it.
            both = f"{result.error}\n{error}" if result.error else str(error)
            is_refusal = isinstance(error, RefusedError) and not result.error
            result.error = RefusedError(both) if is_refusal else SlipwayError(both)
        return result

    def _removed(self, removed: Removed) -> Preview:
        identifier = removed.content.submission_id
        result = Preview(shown(removed.path), identifier, removed=True)
        state = self._state(result)
        unknown = [Effect("teardown", "a teardown of its endpoint and artifacts, if it is deployed")]
        result.effects = effects.teardown(state) if result.compared else unknown
        developer = completed(removed.content.spec, identifier).developer_uid
        if state and state.record and (owner := state.record.plan.spec.developer_uid) != developer:
            result.warnings.append(f"The stack belongs to the developer {owner}, but the file was from {developer}.")
        return result

    def _state(self, result: Preview) -> StackState | None:
        """Sets `result.compared` if the backend answered, whether or not it has the stack."""
        state = None
        try:
            state = None if self._anonymous else self.fleet.state(result.submission_id)
        except SlipwayError as error:
            if _NO_CREDENTIALS.search(str(error)):
                self._anonymous = True
            elif _EMPTY_BACKEND not in str(error):
                result.error = SlipwayError(f"The stack could not be read: {error}")
                return None
        if self._anonymous:
            result.unchecked.append(_NO_STATE)
        else:
            result.compared, result.is_new = True, not (state and state.record)
        return state

    def _compare(self, result: Preview, spec: Spec, state: StackState | None) -> None:
        before = state.record if state else None
        site = self._site(result, state)
        api_key = next_api_key(os.environ.get(API_KEY_VARIABLE), before)
        planner = Planner(self.fleet.platform, before.plan if before else None, _token(), self.update_source)
        try:
            plan = planner.plan(spec, result.submission_id, api_key)
        except RefusedError as error:
            if not (self._anonymous and self._needs_a_token(spec, error)):
                raise
            result.unchecked.append(f"Preflight could not be run without a Hub token: {error}")
            return
        reward = plan.reward.facts if plan.reward else None
        result.findings = preflight.describe(plan.model.facts, reward, plan.findings)
        result.warnings += plan.findings.warnings
        if result.compared:
            after = Recorded(plan=plan, site=site, active=before.active if before else True, api_key=api_key)
            result.changes = effects.changed_fields(before, after)
            result.effects = effects.effects(state or StackState({}), after)
        if before and not before.active:
            result.warnings.append(f"It is inactive, and stays so until `slipway redeploy {result.submission_id}`.")
        if before and not self.update_source:
            self._look_upstream(result, before.plan, plan)

    def _site(self, result: Preview, state: StackState | None) -> Site:
        """Refuses a move. Which machine or cluster `up` will be run against cannot be told from here."""
        site = Site.of(self.fleet.platform, result.submission_id, backend="")
        if state and state.site:
            site = site.model_copy(update={"home": state.site.home, "cluster": state.site.cluster})
            site.must_stay_at(state.site)
        return site

    def _needs_a_token(self, spec: Spec, error: RefusedError) -> bool:
        """A repo that the platform may not use stays refused, since no token would help it."""
        platform, text = self.fleet.platform, str(error)
        default = platform.default_reward.repo if platform.default_reward else None
        allowed = [
            repo for repo in (spec.model_repo, spec.reward_repo) if repo and platform.limits.allows_private(repo)
        ]
        hidden = any(f"{repo} is not on the Hub, or is private" in text for repo in [*allowed, default] if repo)
        return not _token() and (hidden or " is gated. " in text)

    def _look_upstream(self, result: Preview, old: Plan, new: Plan) -> None:
        for artifact in new.artifacts:
            source, revision = source_of(new.spec, artifact.role)
            if source_of(old.spec, artifact.role) != (source, revision):
                continue
            try:
                latest = preflight.resolve(source, revision, _token())
            except SlipwayError as error:
                result.unchecked.append(f"Whether {source} has moved since it was pinned: {error}")
                continue
            if latest != artifact.facts.commit:
                result.moved.append(Moved(source, revision, artifact.facts.commit, latest))

    def _engine_steps(self, identifier: str, file: Path, state: StackState | None) -> list[tuple[str, str, str]]:
        """A new stack is previewed in a backend of its own, because making it in the real one would be a write."""
        active = state.record.active if state and state.record else True
        config = {"submission": file, "platform": self.fleet.platform_file, "updateSource": self.update_source}
        with self.fleet.workspace(identifier, scratch=state is None) as workspace:
            workspace.prepare(state)
            steps = workspace.preview({**config, "active": active})
        return [(op, kind.rpartition(":")[2], name) for op, kind, name in steps]


def _token() -> str | None:
    return os.environ.get("HF_TOKEN") or None
