"""What preflight learns. A stack's record keeps it, so that a built stack needs no Hub."""

from submission.base_model import Model, omitted_if


class Split(Model):
    """A kind of layer whose columns tensor parallelism deals out among the GPUs."""

    layer: str
    columns: int
    # This many must stay together.
    group: int = 1


class CacheLayers(Model):
    """Layers of one type, and the numbers that each remembers of a sequence."""

    layers: int
    per_token: int = 0
    # It looks back over no more tokens than this. 0: over all.
    window: int = 0
    # Whatever the length, as a recurrent layer does.
    state: int = 0


class TemplateTrial(Model):
    """What trying the model's chat template showed."""

    # The template's arguments, as JSON.
    arguments: str
    # The tokens that it adds to a message of one letter.
    shortest_prompt: int
    # Whether the model is asked to reason before it replies.
    reasons: bool = False
    notes: tuple[str, ...] = ()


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
    # The most tokens with which torch holds one copy of a prompt for all candidates. None: any number.
    shared_context: int | None = omitted_if(None)
    # Empty: every layer keeps each token's keys and values.
    cache: tuple[CacheLayers, ...] = omitted_if(())
    # The numbers a token and a layer that vLLM keeps in their place, where attention is compressed.
    latent_size: int = omitted_if(0)
    # Why vLLM would not load it, or would compute something else, though it has the architecture.
    vllm_obstacle: str | None = omitted_if(None)
    # What it is already quantized to, in which case the profile has no effect.
    prequantized: str | None = omitted_if(None)
    # Its build asks transformers, which the build image lacks.
    needs_transformers: bool = omitted_if(False)
    # The model that an adapter is merged into, with its subfolder.
    base_repo: str | None = omitted_if(None)
    base_revision: str = omitted_if("main")
    base_commit: str | None = omitted_if(None)
    # Only where the submission uses the chat template.
    template: TemplateTrial | None = omitted_if(None)
    # None in records older than this field.
    has_chat_template: bool | None = omitted_if(None)
    # Above 1, an earlier release built other weights from this commit, so the artifact has another digest.
    merge_version: int = omitted_if(1)
    # The `BUILDER_VERSION` that found `merge_version`. Facts from an earlier one are reviewed before they are used.
    builder_version: int = omitted_if(1)


class Findings(Model):
    """What those facts mean for one submission on one platform."""

    memory_bytes: int
    # The parts of that which the weights and the KV cache take; the rest is the engine's own.
    weights_bytes: int = 0
    cache_bytes: int = 0
    serving_class: str | None = None
    warnings: tuple[str, ...] = ()
    # Lines that say which prompt and stop words are used.
    prompts: tuple[str, ...] = omitted_if(())
