"""A channel's dynamic providers, the same on both targets."""

from typing import Annotated, ClassVar

from components.providers.base import Provider, Result
from stack_state.journal import stack_journal
from submission.stored import skip_validation
from targets.channels import RoutingTable
from targets.hosts import host_for


class TrafficProvider(Provider):
    """Writes the channel's route directly, since Pulumi could not undo a write when a member's probe fails."""

    kind = "channel:Traffic"
    stage: ClassVar = "traffic"
    watched_inputs: ClassVar = ("table",)
    transient_inputs: ClassVar = ("api_key", "urls", "timeout")

    table: Annotated[RoutingTable, skip_validation(RoutingTable)]
    urls: dict[str, str] | None = None
    api_key: str | None = None
    timeout: float = 60

    def apply(self) -> Result:
        from components.channels.traffic_change import TrafficChange

        return {"url": TrafficChange(self.site, self.table, self.urls or {}, self.api_key, self.timeout, self).apply()}

    def exists(self, result: Result) -> bool:
        return host_for(self.site).channels.router(self.site).matches(self.table)

    def remove(self, result: Result) -> None:
        router = host_for(self.site).channels.router(self.site)
        router.remove()
        if self.table.replicas:
            router.resize(self.table.members, None)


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
