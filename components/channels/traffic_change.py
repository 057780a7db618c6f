"""Changes a channel's routing table. A member gains no traffic before it has answered, and a failure is undone."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus

import requests

from checks.client import one_line
from http_support.headers import SUBMISSION_HEADER, SYNTHETIC_HEADER
from submission.channel import format_shares
from submission.errors import SlipwayError
from submission.settings.serving import REVISION_HEADER
from targets import http_client
from targets.channels import ChannelState, Members, Promotion, RoutingTable
from targets.entrants import update_entrants
from targets.hosts import host_for
from targets.live_channel import LiveChannel, SupersededError, table_at
from targets.reporter import SILENT, Reporter

# An ingress's replicas take a change at different times, so one good answer proves little.
_ANSWERS_IN_A_ROW = 5
_DEFAULT_TIMEOUT_SECONDS = 30
_PROBE_THREADS = 8
_PROBE_BODY = {"instances": [{"chat_history": [{"sender": "User", "message": "Hi"}]}], "parameters": {"max_tokens": 1}}


@dataclass(frozen=True)
class TrafficChange:
    channel: LiveChannel
    api_key: str | None
    # The time limit for one reply, in seconds.
    timeout: float
    reporter: Reporter

    def apply(
        self, before: ChannelState | None, table: RoutingTable, promotion: Promotion | None = None
    ) -> tuple[ChannelState, str]:
        """Moves from `before` to `table`, and returns the new state and the channel's `url`."""
        earlier, reason = before.members if before else {}, "promotion" if promotion else "up"
        # A member that loses traffic is asked nothing, since it may be the reason for the change.
        gaining = [
            name for name, member in table.members.items() if name not in earlier or member.share > earlier[name].share
        ]
        newcomers = {name: member.model_copy(update={"share": 0}) for name, member in table.members.items()}
        # At first the newcomers can be asked for by name, and get no traffic.
        staged = dict(table) | {"members": newcomers | earlier if before else table.members, "promotion": promotion}
        staged["owner_id"] = self.channel.site.owner_id
        state = self.channel.replace(before, (before or ChannelState(**dict(table))).changed(**staged), reason)
        try:
            self.reporter.report("starting its router" if before is None else "trying its members")
            url = self.channel.router.start(state, self.reporter)
            if table.arena:
                update_entrants(self.channel)
            if table.replicas:
                self.channel.router.resize(table.members, self.reporter)
            self.channel.wait_for_replicas(state, self.reporter)
            self._probe(url, state, gaining)
            self.reporter.report(format_shares(table.shares))
            final = state.changed(members=table.members)
            if before and not promotion:
                final = final.replacing(before.promotion.original if before.promotion else earlier)
            state = self.channel.replace(state, final, reason)
            self.channel.wait_for_replicas(state, self.reporter)
        except SupersededError:
            raise
        except Exception:
            go_back(self.channel, state, before)
            raise
        _release_replicas(self.channel, state, before)
        return state, url

    def _probe(self, url: str, state: ChannelState, names: list[str]) -> None:
        with host_for(self.channel.site).endpoints.connect(self.channel.site, url) as address:
            self._wait_for_address(address, url, state)
            with ThreadPoolExecutor(_PROBE_THREADS) as pool:
                try:
                    for name, problem in zip(
                        names, pool.map(lambda name: self._ask(address, name), names), strict=True
                    ):
                        self.reporter.pause(0)  # raises if the user has interrupted
                        if problem:
                            raise SlipwayError(
                                f"{name} does not answer through the channel {state.channel}: {problem}."
                            )
                finally:
                    pool.shutdown(wait=False, cancel_futures=True)

    def _wait_for_address(self, address: str, url: str, state: ChannelState) -> None:
        seconds = state.route.probe_seconds if state.route else _DEFAULT_TIMEOUT_SECONDS
        deadline, successes = time.monotonic() + seconds, 0
        while successes < _ANSWERS_IN_A_ROW:
            successes = successes + 1 if table_at(address.removesuffix(state.path)) == state.routing_hash else 0
            if not successes and time.monotonic() > deadline:
                raise SlipwayError(
                    f"{url} did not lead to the channel's router within {seconds:g} s. Check the host's DNS and "
                    "certificate. If only the cluster can reach it, set cluster.reach: port-forward."
                )
            self.reporter.pause(0.3 if not successes else 0.05 if state.route else 0)

    def _ask(self, address: str, name: str) -> str | None:
        """Returns the reason why the member does not answer through the channel, or None."""
        key = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        headers = key | {SUBMISSION_HEADER: name, SYNTHETIC_HEADER: "1"}
        try:
            # The no-op `auth` keeps requests from replacing the key with a login from .netrc.
            reply = http_client.send(address, self.timeout, headers, "POST", json=_PROBE_BODY, auth=lambda same: same)
        except requests.RequestException as error:
            return f"it cannot be reached ({type(error).__name__})"
        if reply.status_code == HTTPStatus.NOT_FOUND and REVISION_HEADER in reply.headers:
            return (
                "its predictor is from an older release, which does not know channels. On a cluster give it a newer "
                "image; on one machine, deactivate and redeploy it"
            )
        # A full queue is an answer, and may be why the shares are changed.
        if reply.status_code not in (HTTPStatus.OK, HTTPStatus.TOO_MANY_REQUESTS):
            return f"HTTP {reply.status_code} ({one_line(reply.text[:1000])})"
        responder = reply.headers.get(SUBMISSION_HEADER)
        return None if responder == name else f"the answer is from {responder or 'something else'}"


def go_back(channel: LiveChannel, state: ChannelState, before: ChannelState | None) -> None:
    """Undoes the changes from `before` to `state`, unless another command has made one since. It asks no member."""
    if before is None:
        channel.router.remove()
    else:
        # A weighted HTTPRoute of an earlier release cannot return once the router has replaced it.
        pods = before.pods or ((live := channel.router.read()) and live.pods) or None
        restored = before.model_copy(update={"version": state.version, "pods": pods}).changed()
        with suppress(SupersededError):
            channel.replace(channel.router.read() if state.pods and not pods else state, restored, "going back")
            if (restored.route, restored.pods) != (state.route, state.pods):
                channel.router.start(restored, SILENT)
            with suppress(SlipwayError):  # a router that is not running has no shares to take back
                if channel.router.is_started(restored):
                    channel.wait_for_replicas(restored, SILENT)
    _release_replicas(channel, state, before)


def _release_replicas(channel: LiveChannel, state: ChannelState, before: ChannelState | None) -> None:
    """Gives the members of both states the replicas that now apply to them."""
    if state.replicas or (before and before.replicas):
        members: Members = (before.members if before else {}) | state.members
        channel.router.resize(members, None)
