"""What happens around every provider call: parsing, timing, the journal, and errors without tracebacks."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from components import progress
from components.provider import Provider
from storage.journal import Event
from submission.errors import SlipwayError
from submission.names import PLATFORM_STACK
from submission.stored import restore
from submission.unexpected_errors import as_error
from targets.engine_watch import attend, watch
from targets.site import Site

Properties = dict[str, Any]


class Lifecycle:
    def __init__(self, provider: type[Provider]) -> None:
        self.provider = provider

    def differs(self, olds: Properties, news: Properties) -> bool:
        """`olds` are outputs and `news` are inputs, so only named inputs can be compared."""
        watch()
        with _plain_errors():
            old, new = restore(Site, olds["site"]), restore(Site, news["site"])
            new.must_stay_at(old)
            return self._has_work(olds, news) or not new.is_reached_as(old)

    def update(self, olds: Properties, news: Properties) -> Properties:
        """Another way to the same place is only noted, for `refresh` and `destroy`."""
        return self.apply(news) if self._has_work(olds, news) else self._outputs(news, olds.get("result") or {})

    def apply(self, inputs: Properties) -> Properties:
        provider = self._attending(inputs)
        started = time.monotonic()
        try:
            with _plain_errors(provider.stage or ""):
                progress.stop_if_interrupted()
                result = provider.apply()
        except SlipwayError as error:
            _journal(provider.site, _stage(provider, started, error), error)
            raise
        if stage := _stage(provider, started, None):
            result["seconds"], stage.data = stage.seconds, provider.for_the_journal()
            _journal(provider.site, stage, None)
            progress.send(progress.Message(kind="done", stage=stage.name, text=f"{stage.seconds:.1f} s"))
        return self._outputs(inputs, result)

    def holds(self, outputs: Properties) -> bool:
        with _plain_errors():
            return self._attending(outputs).holds(outputs.get("result") or {})

    def refreshed(self, outputs: Properties) -> Properties:
        with _plain_errors():
            return outputs | {"result": self._attending(outputs).refreshed(outputs.get("result") or {})}

    def remove(self, outputs: Properties) -> None:
        provider = self._attending(outputs)
        try:
            with _plain_errors():
                provider.remove(outputs.get("result") or {})
        except SlipwayError as error:
            _journal(provider.site, None, error)
            raise

    def _has_work(self, olds: Properties, news: Properties) -> bool:
        meaning = self.provider.meaning
        return any(meaning(name, olds.get(name)) != meaning(name, news.get(name)) for name in self.provider.watched)

    def _outputs(self, inputs: Properties, result: Properties) -> Properties:
        return {name: value for name, value in inputs.items() if name not in self.provider.secrets} | {"result": result}

    def _attending(self, properties: Properties) -> Provider:
        provider = self.provider.model_validate(properties)
        attend(provider.site)
        return provider


@contextmanager
def _plain_errors(stage: str = "") -> Iterator[None]:
    """Pulumi prints whatever a provider raises as a traceback. It is cut to its message."""
    try:
        yield
    except Exception as cause:
        error = as_error(cause)
        progress.send_error(error, stage)
        sys.tracebacklimit = 0
        raise error from None


def _stage(provider: Provider, started: float, error: SlipwayError | None) -> Event | None:
    if provider.stage is None:
        return None
    seconds = round(time.monotonic() - started, 2)
    return Event(kind="stage", name=provider.stage, seconds=seconds, ok=not error, text=str(error or ""))


def _journal(site: Site, stage: Event | None, error: SlipwayError | None) -> None:
    if site.submission_id == PLATFORM_STACK:
        return
    # The journal may be in the very store that has just failed; the work's own outcome matters more.
    with suppress(SlipwayError):
        journal = site.journal()
        if stage:
            journal.write(site.submission_id, stage)
        if error:
            journal.fail(site.submission_id, str(error), refused=error.exit_code == 2, code=error.code)
