"""The base of the dynamic providers. A provider's fields are its resource's inputs."""

import time
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, PrivateAttr

from components import progress
from submission.stored import lenient
from targets.site import Site

Result = dict[str, Any]
_PRINT_EVERY = 5.0


class Provider(BaseModel):
    """Pulumi turns integers into floats and drops `None`, so a document travels as text.

    The fields are filled from state too, so those that hold documents are `lenient`.
    """

    model_config = ConfigDict(extra="ignore", defer_build=True, protected_namespaces=())

    # `<family>:<class name>`, by which `Stored` finds this class.
    kind: ClassVar[str]
    # The inputs whose change calls `apply` again. Nothing is ever replaced: a new thing has a new resource name.
    watched: ClassVar[tuple[str, ...]] = ()
    # Inputs that `apply` alone needs, and that stay out of the outputs.
    secrets: ClassVar[tuple[str, ...]] = ()

    site: Annotated[Site, lenient(Site)]
    _printed: float = PrivateAttr(0.0)

    @property
    def stage(self) -> str | None:
        """The name under which `apply` is timed, journaled and shown. None for a cheap one."""
        return None

    @classmethod
    def meaning(cls, name: str, value: Any) -> Any:
        """What is compared of a watched input. A release that adds a setting to a document must not change it."""
        return value

    def apply(self) -> Result:
        """Creates or updates, whatever an interrupted call left. A stage's result gains `seconds`."""
        return {}

    def for_the_journal(self) -> Result:
        """What its stage's event keeps, once `apply` has succeeded."""
        return {}

    def holds(self, result: Result) -> bool:
        """False makes `refresh` forget the resource without removing it. An owner always holds."""
        return True

    def refreshed(self, result: Result) -> Result:
        """The result as it is now, of a resource that holds."""
        return result

    def remove(self, result: Result) -> None:
        """Must be repeatable, and raise while anything remains."""

    def say(self, text: str, fraction: float | None = None) -> None:
        """Shows progress. It raises once the user has interrupted, so slow work should call it or `pause` often."""
        progress.send(progress.Message(kind="progress", stage=self.stage or "", text=text, fraction=fraction))
        if fraction in (None, 1) or time.monotonic() - self._printed > _PRINT_EVERY:
            self._printed = time.monotonic()
            print(f"{self.stage}: {text}", flush=True)
        progress.stop_if_interrupted()

    def tell(self, kind: Literal["note", "warning"], text: str) -> None:
        """Unlike progress, it stays on the screen."""
        progress.send(progress.Message(kind=kind, text=text))
        print(f"{kind}: {text}", flush=True)

    def pause(self, seconds: float = 0.05) -> None:
        progress.stop_if_interrupted()
        time.sleep(seconds)
