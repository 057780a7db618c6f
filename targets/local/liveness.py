"""Which local stacks have lost their processes, as after a reboot. It sends no request."""

from functools import cached_property
from pathlib import Path

from stack_state.stacks import Stack, SubmissionStack
from targets import processes


class Liveness:
    """One look at this machine's processes, taken when it is first needed."""

    def has_stopped(self, stack: Stack) -> bool:
        """False where this machine cannot tell: for a stack on a cluster, or on another machine."""
        site = stack.site
        if not (site.home and site.folder.exists()):
            return False
        needed = ["route", *(["endpoints"] if isinstance(stack, SubmissionStack) else [])]
        return any(site.folder / name not in self._running for name in needed)

    @cached_property
    def _running(self) -> set[Path]:
        """The tags of Slipway's processes, and every folder above them."""
        return {path for tag in processes.tagged(Path("/")).values() for path in (tag, *tag.parents)}
