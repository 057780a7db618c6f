"""What happens around every provider call: parsing, timing, the journal, and errors without tracebacks."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from components import progress
from components.provider import Provider
from components.stored import Properties
from storage.journal import Event
from submission.errors import SlipwayError
from submission.names import PLATFORM_STACK
from targets.local.engine_watch import attend
from targets.site import Site


class Lifecycle:
    def __init__(self, provider: type[Provider]) -> None:
        self.provider = provider

    def differs(self, olds: Properties, news: Properties) -> bool:
        """`olds` are outputs and `news` are inputs, so only named inputs can be compared."""
        with _plain_errors():
            Site.model_validate_json(news["site"]).must_stay_at(Site.model_validate_json(olds["site"]))
        return any(olds.get(name) != news.get(name) for name in ("site", *self.provider.watched))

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
            result["seconds"] = stage.seconds
            _journal(provider.site, stage, None)
            progress.send(progress.Message(kind="done", stage=stage.name, text=f"{stage.seconds:.1f} s"))
        return {name: value for name, value in inputs.items() if name not in provider.secrets} | {"result": result}

    def holds(self, outputs: Properties) -> bool:
        with _plain_errors():
            return self._attending(outputs).holds(outputs.get("result") or {})

    def remove(self, outputs: Properties) -> None:
        provider = self._attending(outputs)
        try:
            with _plain_errors():
                provider.remove(outputs.get("result") or {})
        except SlipwayError as error:
            _journal(provider.site, None, error)
            raise

    def _attending(self, properties: Properties) -> Provider:
        provider = self.provider.model_validate(properties)
        attend(provider.site)
        return provider


@contextmanager
def _plain_errors(stage: str = "") -> Iterator[None]:
    """Pulumi prints whatever a provider raises as a traceback. Ours is cut to its message; a bug's is left whole."""
    try:
        yield
    except (SlipwayError, OSError) as cause:
        error = cause if isinstance(cause, SlipwayError) else SlipwayError(str(cause))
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
            journal.fail(site.submission_id, str(error), refused=error.exit_code == 2)
