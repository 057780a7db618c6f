"""Finds the local stacks that have lost their processes, as after a reboot, without sending a request."""

from functools import cached_property
from pathlib import Path

from stack_state.stacks import Stack, SubmissionStack
from targets import processes


class ProcessSnapshot:
    """A snapshot of this machine's processes, taken when it is first needed."""

    def has_stopped(self, stack: Stack) -> bool:
        """Returns whether a process of the stack is missing, or False for a stack on a cluster or another machine."""
        site = stack.site
        if not (site.home and site.folder.exists()):
            return False
        needed = {site.folder / "route"}
        if isinstance(stack, SubmissionStack):
            needed |= {
                site.folder / "endpoints",
                *([(site.local_home.engines / stack.engine).resolve()] if stack.engine else []),
            }
        return not needed <= self._running_tags

    @cached_property
    def _running_tags(self) -> set[Path]:
        """Returns the tags of Slipway's processes, and every folder above them."""
        return {path for tag in processes.tagged(Path("/")).values() for path in (tag, *tag.parents)}
