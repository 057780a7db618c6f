"""The results of preflight. A stack's record stores them, so that a built stack needs no access to the Hub."""

from submission.base_model import FrozenModel, omitted_if
from submission.settings.serving import TokenizerChanges


class ShardedLayer(FrozenModel):
    """A kind of layer whose columns tensor parallelism divides among the GPUs."""

    layer: str
    columns: int
    # The number of adjacent columns that must stay on one GPU.
    group: int = 1


class CacheLayers(FrozenModel):
    """A group of layers of one type, and how many values each keeps in the KV cache."""

    layers: int
    per_token: int = 0
    # The sliding window in tokens, or 0 for full attention.
    window: int = 0
    # Values kept for each sequence regardless of its length, as in a recurrent layer.
    state: int = 0


class TemplateTrial(FrozenModel):
    """The results of rendering sample conversations with the model's chat template."""

    # The template's arguments, as JSON.
    arguments: str
    # The number of tokens in the prompt for a one-letter message.
    shortest_prompt: int
    # True if the prompt makes the model reason before it replies.
    reasons: bool = False
    notes: tuple[str, ...] = ()


class AdapterFacts(FrozenModel):
    """Facts about a LoRA that an engine can apply to its base without merging it."""

    rank: int
    artifact_bytes: int
    source_bytes: int
    tokenizer_changes: TokenizerChanges = omitted_if(TokenizerChanges())


class ModelFacts(FrozenModel):
    """Facts about one commit of a checkpoint under one profile. A size of 0 means unknown, and is not checked."""

    commit: str
    architecture: str
    parameters: int
    source_bytes: int
    artifact_bytes: int
    dtype: str = "bfloat16"
    # Embeddings, heads, norms and whatever else the profile leaves as it is.
    unquantized_parameters: int = 0
    # The context length, in tokens.
    context: int = 0
    # A shorter length that the config gives under another key, beyond which vLLM refuses to start.
    stated_context: int = omitted_if(0)
    # The longest context that the native CPU kernels support; 0 if unsupported, None in older records.
    native_context: int | None = None
    layers: int = 0
    hidden_size: int = 0
    heads: int = 0
    kv_heads: int = 0
    head_size: int = 0
    vocabulary: int = 0  # the number of embeddings
    experts: int = 0
    splits: tuple[ShardedLayer, ...] = ()
    # Tokens that look like chat markers, such as <|im_start|>. None if there are too many to store.
    control_tokens: tuple[str, ...] | None = None
    # Remarks for the submitter that do not block a deployment.
    notes: tuple[str, ...] = ()
    # The longest context at which torch shares one copy of a prompt among all candidates. None means no limit.
    shared_context: int | None = omitted_if(None)
    # Empty if every layer caches every token's keys and values.
    cache: tuple[CacheLayers, ...] = omitted_if(())
    # The values that vLLM caches for each token and layer under latent (compressed) attention.
    latent_size: int = omitted_if(0)
    # The reason why vLLM would reject the model or compute wrong results, although it knows the architecture.
    vllm_obstacle: str | None = omitted_if(None)
    # A hash of the config that vLLM is given, and one of the whole shape if the model's weights can be swapped.
    config_digest: str = omitted_if("")
    shape_digest: str | None = omitted_if(None)
    # The checkpoint's existing quantization, if any, in which case the profile has no effect.
    prequantized: str | None = omitted_if(None)
    # True if Slipway's table of families lacks it, so that its build needs transformers, which the build image lacks.
    needs_transformers: bool = omitted_if(False)
    # The model that an adapter is merged into, with its subfolder.
    base_repo: str | None = omitted_if(None)
    base_revision: str = omitted_if("main")
    base_commit: str | None = omitted_if(None)
    # For a chat model's LoRA: its unmerged form, or else the reason why it has none. Older records have neither.
    adapter: AdapterFacts | None = omitted_if(None)
    merge_reason: str | None = omitted_if(None)
    # Set only if the submission uses the chat template.
    template: TemplateTrial | None = omitted_if(None)
    # None in records older than this field.
    has_chat_template: bool | None = omitted_if(None)
    # Above 1, an earlier release built other weights from this commit, so the artifact has another digest.
    merge_version: int = omitted_if(1)
    # The `BUILDER_VERSION` that found `merge_version`. Facts from an earlier one are checked again before use.
    builder_version: int = omitted_if(1)


class PreflightFindings(FrozenModel):
    """Preflight's conclusions for one submission on one platform."""

    memory_bytes: int
    # The parts of `memory_bytes` for the weights and the KV cache; the rest is the engine's overhead.
    weights_bytes: int = 0
    cache_bytes: int = 0
    serving_class: str | None = None
    warnings: tuple[str, ...] = ()
    # Lines that say which prompt and stop words are used.
    prompts: tuple[str, ...] = omitted_if(())
    # For a LoRA that is merged into its base, the reason.
    merge_reason: str | None = omitted_if(None)
