"""What preflight learns. A stack's record keeps it, so that a built stack needs no Hub."""

from submission.model import Model


class Split(Model):
    """A kind of layer whose columns tensor parallelism deals out among the GPUs."""

    layer: str
    columns: int
    # This many must stay together.
    group: int = 1


class ModelFacts(Model):
    """One commit of one checkpoint, under one profile. A size of 0 is unknown, and is not judged."""

    commit: str
    architecture: str
    parameters: int
    source_bytes: int
    artifact_bytes: int
    dtype: str = "bfloat16"
    # Embeddings, heads, norms and whatever else the profile leaves as it is.
    unquantized_parameters: int = 0
    # The most tokens that it can attend to.
    context: int = 0
    # The most with which the native kernels serve it; 0: they never do. None in records older than this field.
    native_context: int | None = None
    layers: int = 0
    hidden_size: int = 0
    heads: int = 0
    kv_heads: int = 0
    head_size: int = 0
    vocabulary: int = 0
    experts: int = 0
    splits: tuple[Split, ...] = ()
    # Those of its tokens that look like a chat template's markers, such as <|im_start|>. None: too many to keep.
    control_tokens: tuple[str, ...] | None = None
    # What the submitter should know about the checkpoint, though it stops nothing.
    notes: tuple[str, ...] = ()


class Findings(Model):
    """What those facts mean for one submission on one platform."""

    memory_bytes: int
    # The parts of that which the weights and the KV cache take; the rest is the engine's own.
    weights_bytes: int = 0
    cache_bytes: int = 0
    serving_class: str | None = None
    warnings: tuple[str, ...] = ()
