"""What an engine's server is told to serve, and what it reports back. A server may serve several models in its life."""

from typing import Literal

from pydantic import BaseModel, Field

from submission.settings.spares import StoredPool

ASSIGNMENT_FILE = "assignment.json"
# A server answers this with an `EngineState`, and the other with the archive that `EngineState.compiled` names.
STATE_PATH, COMPILED_PATH = "/state", "/compiled"


class Assignment(BaseModel):
    # A server loads its weights anew whenever this changes. It also names their download folder.
    id: str = Field(pattern=r"^[0-9a-f]{12}$")
    # The artifacts' URIs or folders. The reward model is the same for all of a server's assignments.
    model: str
    reward: str | None = None
    # The S3 prefix of vLLM's caches, on a cluster.
    compiled: str | None = None
    # The engine's name, and the secret that it requires of its predictors. A spare has neither.
    engine: str | None = None
    token: str = Field("", repr=False)
    # On one machine: a spare's pool, and the Unix time at which it ends.
    pool: StoredPool | None = None
    expires: float | None = None


class Phase(BaseModel):
    """One part of an engine's start. Phases overlap."""

    name: str
    # A Unix time.
    started: float
    seconds: float


class EngineState(BaseModel):
    # The id of the assignment that the server has finished, and the engine that it serves by it.
    assignment: str | None = None
    engine: str | None = None
    # A "cached" start uses what vLLM compiled for an earlier model. A "spare" loads anew where it could not swap.
    start: Literal["cold", "cached", "spare", "swapped"] = "cold"
    phases: list[Phase] = []
    # The name of the archive of what vLLM has compiled, if this start made one.
    compiled: str | None = Field(None, pattern=r"^[0-9a-f]{32}$")
