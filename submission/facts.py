"""What preflight learns. A stack's record keeps it, so that a built stack needs no Hub."""

from submission.model import Model


class ModelFacts(Model):
    """One commit of one checkpoint, under one profile."""

    commit: str
    architecture: str
    parameters: int
    source_bytes: int
    artifact_bytes: int


class Findings(Model):
    """What those facts mean for one submission on one platform."""

    memory_bytes: int
    serving_class: str | None = None
    warnings: tuple[str, ...] = ()
