"""The base class of the dynamic providers. A provider's fields are its resource's inputs."""

import time
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, PrivateAttr

from components import progress
from stack_state.site import Site
from submission.stored import skip_validation

Result = dict[str, Any]
_PRINT_INTERVAL_SECONDS = 5.0


class Provider(BaseModel):
    """Creates, checks and removes one kind of resource.

    Pulumi turns integers into floats and drops `None`, so structured inputs are passed as JSON text. The fields are
    also filled from stored state, so those that hold a stored document use `skip_validation`.
    """

    model_config = ConfigDict(extra="ignore", defer_build=True, protected_namespaces=())

    # `<family>:<resource type>`. It is stored in state, and `Stored` finds this class by it.
    kind: ClassVar[str]
    # The inputs whose change calls `apply` again. Nothing is ever replaced: a new thing has a new resource name.
    watched_inputs: ClassVar[tuple[str, ...]] = ()
    # Inputs that only `apply` needs, such as secrets. They stay out of the outputs.
    transient_inputs: ClassVar[tuple[str, ...]] = ()

    site: Annotated[Site, skip_validation(Site)]
    _last_printed: float = PrivateAttr(0.0)

    @property
    def stage(self) -> str | None:
        """The name under which `apply` is timed, journaled and shown, or None if it is quick."""
        return None

    @classmethod
    def comparable(cls, name: str, value: Any) -> Any:
        """Returns a watched input in the form that is compared, in which a new setting at its default is no change."""
        return value

    def apply(self) -> Result:
        """Creates or updates the resource. It must cope with whatever an interrupted call has left."""
        return {}

    def journal_data(self) -> Result:
        """Returns the data for the stage's event in the journal, once `apply` has succeeded."""
        return {}

    def exists(self, result: Result) -> bool:
        """Tells `refresh` whether to keep the resource. False skips `remove`, so an owner of others must say True."""
        return True

    def refreshed(self, result: Result) -> Result:
        """Returns the current result of a resource that exists."""
        return result

    def remove(self, result: Result) -> None:
        """Deletes the resource. It must be safe to repeat, and must raise while anything remains."""

    def report(self, text: str, fraction: float | None = None) -> None:
        """Shows progress. It raises once the user has interrupted, so slow work should call it or `pause` often."""
        progress.send(progress.Message(kind="progress", stage=self.stage or "", text=text, fraction=fraction))
        if fraction in (None, 1) or time.monotonic() - self._last_printed > _PRINT_INTERVAL_SECONDS:
            self._last_printed = time.monotonic()
            print(f"{self.stage}: {text}" if self.stage else text, flush=True)
        progress.stop_if_interrupted()

    def log(self, kind: Literal["note", "warning"], text: str) -> None:
        """Shows a message that stays on the screen, unlike progress."""
        progress.send(progress.Message(kind=kind, text=text))
        print(f"{kind}: {text}", flush=True)

    def pause(self, seconds: float) -> None:
        progress.stop_if_interrupted()
        time.sleep(seconds)
