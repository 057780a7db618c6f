"""A channel's dynamic providers, the same on both targets."""

from contextlib import suppress
from typing import Annotated, ClassVar

from components.provider import Provider, Result
from submission.errors import SlipwayError
from submission.stored import lenient
from targets.channels import Table
from targets.hosts import host_of


class Traffic(Provider):
    """It writes the route itself, since Pulumi could not take a write back when a probe fails."""

    kind = "channel:Traffic"
    watched: ClassVar = ("table",)
    secrets: ClassVar = ("api_key", "urls", "timeout")

    table: Annotated[Table, lenient(Table)]
    urls: dict[str, str] | None = None
    api_key: str | None = None
    timeout: float = 60

    @property
    def stage(self) -> str:
        return "traffic"

    def apply(self) -> Result:
        from components.channels.moving import Move

        return {"url": Move(self.site, self.table, self.urls or {}, self.api_key, self.timeout, self).make()}

    def holds(self, result: Result) -> bool:
        return host_of(self.site).board(self.site).follows(self.table)

    def remove(self, result: Result) -> None:
        board = host_of(self.site).board(self.site)
        board.remove()
        if self.table.replicas:
            board.resize(self.table.members, None)


class Shares(Provider):
    """The last resource of a channel's update, so it describes what is in force."""

    kind = "channel:Shares"
    watched: ClassVar = ("traffic", "replicas", "url")

    url: str

    def apply(self) -> Result:
        self.site.journal().set_status(self.site.submission_id, "deployed", url=self.url)
        return {}

    def remove(self, result: Result) -> None:
        host_of(self.site).must_allow_removal(self.site)
        with suppress(SlipwayError):
            self.site.journal().begin_teardown(self.site.submission_id)
