"""Wraps each provider call: it parses the inputs, times the call, writes the journal and hides tracebacks."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from components import progress
from components.providers.base import Provider
from stack_state.events import Event
from stack_state.journal import stack_journal
from stack_state.site import Site
from submission.errors import SlipwayError
from submission.names import PLATFORM_STACK
from submission.stored import restore
from submission.unexpected_errors import to_slipway_error
from targets.engine_watchdog import register_provider, start_watchdog

Properties = dict[str, Any]


class ProviderLifecycle:
    def __init__(self, provider: type[Provider]) -> None:
        self.provider = provider

    def differs(self, olds: Properties, news: Properties) -> bool:
        """Returns whether a watched input or a connection setting changed, and refuses a change of location.

        `olds` are outputs and `news` are inputs, so their other keys cannot be compared.
        """
        start_watchdog()
        with _without_traceback():
            old, new = restore(Site, olds["site"]), restore(Site, news["site"])
            new.require_same_location(old)
            return self._has_changed_inputs(olds, news) or not new.has_same_connection(old)

    def update(self, olds: Properties, news: Properties) -> Properties:
        """Applies changed inputs. If only the connection settings changed, it just stores them."""
        if self._has_changed_inputs(olds, news):
            return self.apply(news)
        return self._outputs(news, olds.get("result") or {})

    def apply(self, inputs: Properties) -> Properties:
        provider = self._load_provider(inputs)
        started = time.monotonic()
        try:
            with _without_traceback(provider.stage or ""):
                progress.stop_if_interrupted()
                result = provider.apply()
        except SlipwayError as error:
            _write_journal(provider.site, _stage_event(provider, started, error), error)
            raise
        if stage := _stage_event(provider, started, None):
            result["seconds"], stage.data = stage.seconds, provider.journal_data()
            _write_journal(provider.site, stage, None)
            progress.send(progress.Message(kind="done", stage=stage.name, text=f"{stage.seconds:.1f} s"))
        return self._outputs(inputs, result)

    def read(self, outputs: Properties) -> Properties | None:
        """Returns the refreshed outputs, or None if the resource is gone."""
        with _without_traceback():
            provider, result = self._load_provider(outputs), outputs.get("result") or {}
            return outputs | {"result": provider.refreshed(result)} if provider.exists(result) else None

    def remove(self, outputs: Properties) -> None:
        provider = self._load_provider(outputs)
        try:
            with _without_traceback():
                provider.remove(outputs.get("result") or {})
        except SlipwayError as error:
            _write_journal(provider.site, None, error)
            raise

    def _has_changed_inputs(self, olds: Properties, news: Properties) -> bool:
        comparable, watched = self.provider.comparable, self.provider.watched_inputs
        return any(comparable(name, olds.get(name)) != comparable(name, news.get(name)) for name in watched)

    def _outputs(self, inputs: Properties, result: Properties) -> Properties:
        kept = {name: value for name, value in inputs.items() if name not in self.provider.transient_inputs}
        return kept | {"result": result}

    def _load_provider(self, properties: Properties) -> Provider:
        provider = self.provider.model_validate(properties)
        register_provider(provider.site)
        return provider


@contextmanager
def _without_traceback(stage: str = "") -> Iterator[None]:
    """Cuts an exception down to its message, since Pulumi prints a whole traceback for whatever a provider raises."""
    try:
        yield
    except Exception as cause:
        error = to_slipway_error(cause)
        progress.send_error(error, stage)
        sys.tracebacklimit = 0
        raise error from None


def _stage_event(provider: Provider, started: float, error: SlipwayError | None) -> Event | None:
    if provider.stage is None:
        return None
    seconds = round(time.monotonic() - started, 2)
    return Event(kind="stage", name=provider.stage, seconds=seconds, ok=not error, text=str(error or ""))


def _write_journal(site: Site, stage: Event | None, error: SlipwayError | None) -> None:
    if site.submission_id == PLATFORM_STACK:
        return
    # The journal may be in the very store that has just failed; the work's own outcome matters more.
    with suppress(SlipwayError):
        journal = stack_journal(site)
        if stage:
            journal.write(stage)
        if error:
            journal.record_failure(error)
