"""Changes the table that a channel's router follows, and waits until every replica has it."""

import time
from collections.abc import Callable
from contextlib import suppress

from http_support.headers import TABLE_HEADER
from stack_state.events import Event
from stack_state.journal import stack_journal
from stack_state.site import Site
from submission.errors import SlipwayError
from targets import http_client
from targets.channels import ChannelState
from targets.hosts import host_for
from targets.reporter import Reporter

_ARRIVAL_TIMEOUT_SECONDS = 30
# The kubelet may act on a notice before it has seen the new table.
_NOTICE_INTERVAL_SECONDS = 2


class SupersededError(SlipwayError):
    def __init__(self, channel: str) -> None:
        super().__init__(f"Another command, such as a rollback, has changed the channel {channel} meanwhile.")


class LiveChannel:
    def __init__(self, site: Site) -> None:
        self.site, self.router = site, host_for(site).channels.router(site)

    def replace(self, known: ChannelState | None, state: ChannelState, reason: str) -> ChannelState:
        """Stores `state`, unless another command has changed the table since it was `known`."""

        def change(live: ChannelState | None) -> ChannelState:
            if (live and live.version) != (known and known.version):
                raise SupersededError(state.channel)
            return state.model_copy(update={"entrants": live.entrants if live and state.arena else {}})

        state = self.router.update(change)
        self.router.notify(state)
        if known is None or known.shares != state.shares:
            with suppress(SlipwayError):  # traffic must move even while the journal's store is down
                stack_journal(self.site).write(Event(kind="shares", name=reason, data=state.shares))
        return state

    def amend(self, change: Callable[[ChannelState], ChannelState]) -> ChannelState:
        """Changes a part of the state that does not concern the shares. It is no new version."""

        def change_existing(live: ChannelState | None) -> ChannelState:
            if live is None:
                raise SupersededError(self.site.submission_id)
            return change(live)

        return self.router.update(change_existing)

    def wait_for_replicas(self, state: ChannelState, reporter: Reporter) -> None:
        started = notified = time.monotonic()
        while problem := self._lagging_replica(state):
            if time.monotonic() - notified > _NOTICE_INTERVAL_SECONDS:
                if (live := self.router.read()) is None or live.version > state.version:
                    raise SupersededError(state.channel)
                self.router.notify(state)
                notified = time.monotonic()
            if time.monotonic() - started > _ARRIVAL_TIMEOUT_SECONDS:
                raise SlipwayError(
                    f"The router did not take the new shares in {_ARRIVAL_TIMEOUT_SECONDS} s: {problem}."
                )
            reporter.pause(0.05)

    def _lagging_replica(self, state: ChannelState) -> str | None:
        try:
            with self.router.replicas() as origins:
                if not origins:
                    return "it is not running"
                lagging = (name for name, origin in origins.items() if table_at(origin) != state.routing_hash)
                return next((f"{name} has other shares, or does not answer" for name in lagging), None)
        except SlipwayError as error:  # a replica may have just gone
            return str(error).rstrip(".")


def table_at(origin: str) -> str | None:
    """Returns the hash of the routing table that a router has, or None if it does not answer."""
    with suppress(OSError):
        return http_client.send(f"{origin}/healthz", 5).headers.get(TABLE_HEADER)
    return None
