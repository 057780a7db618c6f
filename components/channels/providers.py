"""A channel's dynamic providers, the same on both targets."""

from typing import Annotated, ClassVar

from components.providers.base import Provider, Result
from stack_state.journal import stack_journal
from submission.stored import skip_validation
from targets.channels import RoutingTable
from targets.entrants import expected_entrants
from targets.hosts import host_for
from targets.live_channel import LiveChannel, SupersededError


class TrafficProvider(Provider):
    """Runs the channel's router and writes its table, since Pulumi could not undo a write when a probe fails."""

    kind = "channel:Traffic"
    stage: ClassVar = "traffic"
    # `has_drifted` is never stored, so it is a change exactly when it is given.
    watched_inputs: ClassVar = ("table", "has_drifted")
    transient_inputs: ClassVar = ("api_key", "timeout", "version", "has_drifted")

    table: Annotated[RoutingTable, skip_validation(RoutingTable)]
    api_key: str | None = None
    timeout: float = 60
    # The version of the live state that the program saw.
    version: int | None = None

    def apply(self) -> Result:
        from components.channels.traffic_change import TrafficChange

        channel = LiveChannel(self.site)
        if (before := channel.router.read()) and before.version != self.version:
            raise SupersededError(self.table.channel)
        return {"url": TrafficChange(channel, self.api_key, self.timeout, self).apply(before, self.table)[1]}

    def exists(self, result: Result) -> bool:
        router = host_for(self.site).channels.router(self.site)
        if not ((live := router.read()) and live.table == self.table and router.is_started(live)):
            return False
        return live.entrants == expected_entrants(self.site, live)

    def remove(self, result: Result) -> None:
        router = host_for(self.site).channels.router(self.site)
        live = router.read()
        router.remove()
        if self.table.replicas:
            router.resize(self.table.members | (live.members if live else {}), None)


class ChannelRecordProvider(Provider):
    """The last resource of a channel's update, which therefore describes the shares in force."""

    kind = "channel:Shares"
    watched_inputs: ClassVar = ("traffic", "replicas", "url")

    url: str

    def apply(self) -> Result:
        stack_journal(self.site).record_success(self.url)
        return {}

    def remove(self, result: Result) -> None:
        host_for(self.site).cleanup.validate_removal(self.site)
        stack_journal(self.site).record_teardown_start()
