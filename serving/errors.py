"""Errors that can occur while generating."""

from submission.errors import SlipwayError


class EngineDownError(SlipwayError):
    """The engine has died, or cannot be reached."""


class BrokenModelError(SlipwayError):
    def __init__(self, which: str = "model") -> None:
        super().__init__(f"The {which} computes numbers that are not finite (NaN or infinity). Check its weights.")


class BrokenTemplateError(SlipwayError):
    """A chat template exceeded its time, memory or output limit."""
