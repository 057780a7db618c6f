"""Changing a channel's table: no request reaches a member before it has answered, and a failure changes nothing."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus

import requests

from checks.client import Endpoint, one_line
from http_support.headers import CHANNEL_HEADER, SUBMISSION_HEADER, TABLE_HEADER
from storage.store import is_loopback
from submission.channel import shares_text
from submission.errors import SlipwayError
from submission.settings.serving import REVISION_HEADER
from targets.channels import Board, Table
from targets.hosts import host_of
from targets.reporting import Reporter
from targets.site import Site

# Each replica of a gateway learns of a change by itself.
_ANSWERS_IN_A_ROW = 5
_LOCAL_SECONDS = 30
_PROBE = {"instances": [{"chat_history": [{"sender": "User", "message": "Hi"}]}], "parameters": {"max_tokens": 1}}


@contextmanager
def through(member: Site, own_url: str, channel: str, url: str, api_key: str | None) -> Iterator[Endpoint]:
    """One member, by way of the channel at `url`. Where only pods can be reached, as the gateway would call it."""
    if member.reach != "port-forward":
        yield Endpoint(url, None, api_key, {SUBMISSION_HEADER: member.submission_id})
        return
    with host_of(member).reach(member, own_url) as address:
        path = f"{address.partition('/v1/')[0]}/v1/models/{channel}:predict"
        yield Endpoint(path, None, api_key, {CHANNEL_HEADER: channel})


class _Steadfast:
    """Going back is not interrupted."""

    def say(self, text: str, fraction: float | None = None) -> None:
        print(f"going back: {text}", flush=True)

    def pause(self, seconds: float) -> None:
        time.sleep(seconds)


@dataclass(frozen=True)
class Move:
    site: Site
    table: Table
    # Each member's own address.
    urls: dict[str, str]
    api_key: str | None
    # For one reply.
    timeout: float
    reporter: Reporter

    @property
    def _board(self) -> Board:
        return host_of(self.site).board(self.site)

    def make(self) -> str:
        """Returns the channel's `url`."""
        board, table = self._board, self.table
        before = board.read()
        everyone = (before.members if before else {}) | table.members
        try:
            if before and (staged := before.on_the_way_to(table)) != table:
                self._put_in_force(staged, "trying its members")
            url = self._put_in_force(table, shares_text(table.shares))
            if before and before.replicas:
                board.resize(everyone, None)
            return url
        except Exception:
            if before:
                self._await(board.write(before, _Steadfast()), before, _Steadfast(), must_arrive=False)
            else:
                board.remove()
            if table.replicas or (before and before.replicas):
                board.resize(everyone, None)
            raise

    def _put_in_force(self, table: Table, text: str) -> str:
        self.reporter.say(text)
        url = self._board.write(table, self.reporter)
        if table.replicas:
            self._board.resize(self.table.members, self.reporter)
        self._await(url, table, self.reporter)
        for name in self.table.members:
            self.reporter.pause(0)
            if problem := self._probe(url, name):
                raise SlipwayError(f"{name} does not answer through the channel {table.channel}: {problem}.")
        return url

    def _await(self, url: str, table: Table, reporter: Reporter, must_arrive: bool = True) -> None:
        """Until answers carry the table's mark. Where the gateway cannot be reached, its acceptance must do."""
        if self.site.reach == "port-forward":
            return
        seconds = table.route.probe_seconds if table.route else _LOCAL_SECONDS
        deadline = time.monotonic() + (seconds if must_arrive else min(seconds, _LOCAL_SECONDS))
        # Any member's answer bears the mark, and any may hang: above all one that is leaving.
        names = sorted(table.members, key=lambda name: name not in self.table.members)
        good = misses = 0
        while good < _ANSWERS_IN_A_ROW:
            name, hangs = names[misses % len(names)], False
            try:
                reply = _call("GET", Endpoint(url.removesuffix(":predict"), None, None, {SUBMISSION_HEADER: name}), 10)
                problem = None if reply.headers.get(TABLE_HEADER) == table.mark else f"it answers {reply.status_code}"
            except requests.RequestException as error:
                problem = f"it cannot be reached ({type(error).__name__})"
                hangs = isinstance(error, requests.ReadTimeout)
            good, misses = (0, misses + 1) if problem else (good + 1, misses)
            if problem and misses >= len(names) and time.monotonic() > deadline:
                if not must_arrive:
                    return
                if hangs:
                    raise SlipwayError(f"{name} does not answer through the channel {table.channel}: {problem}.")
                raise SlipwayError(
                    f"{url} did not take the new shares within {seconds:g} s: {problem}. Check the host's DNS and "
                    "certificate. If only the cluster can reach it, set cluster.reach: port-forward."
                )
            reporter.pause(0.3 if problem else 0.05 if table.route else 0)

    def _probe(self, url: str, name: str) -> str | None:
        member = self.site.of_another(name, self.table.members[name].backend)
        try:
            with through(member, self.urls[name], self.table.channel, url, self.api_key) as endpoint:
                reply = _call("POST", endpoint, self.timeout)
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
        if SUBMISSION_HEADER in endpoint.headers and (who := reply.headers.get(SUBMISSION_HEADER)) != name:
            return f"the answer is {who}'s" if who else "the gateway does not apply the route's header filters"
        return None


def _call(method: str, endpoint: Endpoint, seconds: float) -> requests.Response:
    key = {"Authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else {}
    with requests.Session() as session:
        session.trust_env = not is_loopback(endpoint.url)
        body, headers = _PROBE if method == "POST" else None, {**key, **endpoint.headers}
        # Without an `auth` of its own, a .netrc would replace the key.
        options = {"auth": lambda request: request, "timeout": seconds, "allow_redirects": False}
        return session.request(method, endpoint.url, json=body, headers=headers, **options)  # type: ignore[arg-type]
