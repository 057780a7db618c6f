"""Changes a channel's routing table. A member gets no traffic before it has answered, and a failure is undone."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus

import requests

from checks.client import HttpEndpoint, one_line
from http_support.headers import CHANNEL_HEADER, SUBMISSION_HEADER, TABLE_HEADER
from stack_state.site import Site
from submission.channel import format_shares
from submission.errors import SlipwayError
from submission.settings.serving import REVISION_HEADER
from targets import http_client
from targets.channels import RoutingTable, TrafficRouter
from targets.hosts import host_for
from targets.reporter import PlainReporter, Reporter

# A gateway's replicas take a change at different times, so one good answer proves little.
_ANSWERS_IN_A_ROW = 5
_DEFAULT_TIMEOUT_SECONDS = 30
_PROBE_BODY = {"instances": [{"chat_history": [{"sender": "User", "message": "Hi"}]}], "parameters": {"max_tokens": 1}}


@contextmanager
def member_endpoint(member: Site, own_url: str, channel: str, url: str, api_key: str | None) -> Iterator[HttpEndpoint]:
    """Gives an endpoint for one member through the channel. With a port-forward, it imitates the gateway's request."""
    if member.reach != "port-forward":
        yield HttpEndpoint(url, None, api_key, {SUBMISSION_HEADER: member.submission_id})
        return
    with host_for(member).endpoints.connect(member, own_url) as address:
        path = f"{address.partition('/v1/')[0]}/v1/models/{channel}:predict"
        yield HttpEndpoint(path, None, api_key, {CHANNEL_HEADER: channel})


@dataclass(frozen=True)
class TrafficChange:
    site: Site
    table: RoutingTable
    # Each member's own address.
    urls: dict[str, str]
    api_key: str | None
    # The time limit for one reply, in seconds.
    timeout: float
    reporter: Reporter

    @property
    def _router(self) -> TrafficRouter:
        return host_for(self.site).channels.router(self.site)

    def apply(self) -> str:
        """Makes the change, and returns the channel's `url`."""
        router, table = self._router, self.table
        before = router.read()
        all_members = (before.members if before else {}) | table.members
        try:
            if before and (staged := before.staged_for(table)) != table:
                self._write_and_probe(staged, "trying its members")
            url = self._write_and_probe(table, format_shares(table.shares))
            if before and before.replicas:
                router.resize(all_members, None)
            return url
        except Exception:
            if before:
                # Unlike `self.reporter`, this one does not raise after an interruption, since a rollback must finish.
                reporter = PlainReporter(lambda text: print(f"going back: {text}", flush=True))
                self._wait_for_table(router.write(before, reporter), before, reporter, required=False)
            else:
                router.remove()
            if table.replicas or (before and before.replicas):
                router.resize(all_members, None)
            raise

    def _write_and_probe(self, table: RoutingTable, text: str) -> str:
        self.reporter.report(text)
        url = self._router.write(table, self.reporter)
        if table.replicas:
            self._router.resize(self.table.members, self.reporter)
        self._wait_for_table(url, table, self.reporter)
        for name in self.table.members:
            self.reporter.pause(0)  # raises if the user has interrupted
            if problem := self._probe(url, name):
                raise SlipwayError(f"{name} does not answer through the channel {table.channel}: {problem}.")
        return url

    def _wait_for_table(self, url: str, table: RoutingTable, reporter: Reporter, required: bool = True) -> None:
        """Waits until answers carry the table's hash. With a port-forward, the gateway cannot be asked."""
        if self.site.reach == "port-forward":
            return
        seconds = table.route.probe_seconds if table.route else _DEFAULT_TIMEOUT_SECONDS
        deadline = time.monotonic() + (seconds if required else min(seconds, _DEFAULT_TIMEOUT_SECONDS))
        # Any member's answer carries the hash. Members that are leaving are asked last, since they may hang.
        names = sorted(table.members, key=lambda name: name not in self.table.members)
        successes = misses = 0
        while successes < _ANSWERS_IN_A_ROW:
            name, timed_out = names[misses % len(names)], False
            endpoint = HttpEndpoint(url.removesuffix(":predict"), None, None, {SUBMISSION_HEADER: name})
            try:
                reply = _request("GET", endpoint, 10)
                is_current = reply.headers.get(TABLE_HEADER) == table.routing_hash
                problem = None if is_current else f"it answers {reply.status_code}"
            except requests.RequestException as error:
                problem = f"it cannot be reached ({type(error).__name__})"
                timed_out = isinstance(error, requests.ReadTimeout)
            successes, misses = (0, misses + 1) if problem else (successes + 1, misses)
            if problem and misses >= len(names) and time.monotonic() > deadline:
                if not required:
                    return
                if timed_out:
                    raise SlipwayError(f"{name} does not answer through the channel {table.channel}: {problem}.")
                raise SlipwayError(
                    f"{url} did not take the new shares within {seconds:g} s: {problem}. Check the host's DNS and "
                    "certificate. If only the cluster can reach it, set cluster.reach: port-forward."
                )
            reporter.pause(0.3 if problem else 0.05 if table.route else 0)

    def _probe(self, url: str, name: str) -> str | None:
        """Returns the reason why the member does not answer through the channel, or None."""
        member = self.site.with_stack(name, self.table.members[name].backend)
        try:
            with member_endpoint(member, self.urls[name], self.table.channel, url, self.api_key) as endpoint:
                reply = _request("POST", endpoint, self.timeout)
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
        if SUBMISSION_HEADER in endpoint.headers and (responder := reply.headers.get(SUBMISSION_HEADER)) != name:
            return (
                f"the answer is {responder}'s" if responder else "the gateway does not apply the route's header filters"
            )
        return None


def _request(method: str, endpoint: HttpEndpoint, timeout: float) -> requests.Response:
    key = {"Authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else {}
    body, headers = _PROBE_BODY if method == "POST" else None, {**key, **endpoint.headers}
    # The no-op `auth` keeps requests from replacing the key with a login from .netrc.
    return http_client.send(endpoint.url, timeout, headers, method, json=body, auth=lambda request: request)
