"""The `ModelFacts` of a checkpoint, computed with the same reader and layout as its build will use."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from checks.preflight.control_tokens import known_control_tokens
from checks.preflight.vocabulary import validate_vocabulary
from quantize.adapters.source import AdapterSource
from quantize.architectures import architecture_of, prequantized, shape, vllm
from quantize.architectures.description import Architecture
from quantize.architectures.embedded_engine import ANY_LENGTH, native_context, shared_context
from quantize.artifact.layout import ShardItem, plan_layout
from quantize.checkpoint import CONFIG, Checkpoint, read_checkpoint
from quantize.formats.small_files import parse_object
from quantize.formats.tensors import FLOATS, brief_list
from quantize.introspection.tokenizer_info import TokenizerInfo, load_tokenizer
from storage.source import Source
from submission.facts import ModelFacts, ShardedLayer
from submission.spec import Profile, Role

# The user gets a note if fused experts, which stay unquantized, are more than this share of the weights.
_MAX_FUSED_SHARE = 0.5


def read_model_facts(source: Source, profile: Profile, role: Role) -> ModelFacts:
    profile = "none" if role == "reward" else profile
    checkpoint = read_checkpoint(source, role, compare_in_full=False, to_quantize=profile != "none")
    layout = plan_layout(checkpoint, profile)
    config, built_config = checkpoint.config, parse_object(source.label, CONFIG, layout.files[CONFIG])
    if role == "model" and not (is_causal := built_config.get("is_causal", True)):
        raise config.refusal(
            f"gives is_causal as {json.dumps(is_causal)}, so each token sees those after it, as in an embedding model. "
            "Remove the key, or submit a chat model"
        )
    native_length = native_context(built_config) if role == "model" else 0
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(load_tokenizer, source.label, layout.files)
        # A model that the native kernels support needs no description from transformers, which saves importing torch.
        described = None if native_length else _verified_architecture(checkpoint)
        tokenizer = loading.result()
    if tokenizer.config_problem and native_length:
        raise config.refusal(
            f"is refused by transformers ({tokenizer.config_problem}). Correct it, or copy it from the base model"
        )
    usable_tokens, vocabulary_notes = validate_vocabulary(checkpoint, tokenizer)
    items = [item for shard in layout.shards for item in shard.items]
    has_heads, shared = not config.is_encoder, shared_context(built_config)
    adapter, merge_reason = None, None
    if isinstance(source, AdapterSource) and role == "model":
        from checks.preflight.adapter_facts import inspect_adapter  # imports numpy

        adapter, merge_reason = inspect_adapter(source, checkpoint, layout.files[CONFIG], tokenizer)
    return ModelFacts(
        commit=source.commit,
        architecture=config.architecture,
        parameters=checkpoint.parameters,
        source_bytes=layout.source_bytes,
        artifact_bytes=layout.size,
        dtype=FLOATS[checkpoint.dtype],
        unquantized_parameters=sum(i.tensor.elements for i in items if not i.scheme and i.tensor.dtype in FLOATS),
        context=max(0, config.context),
        stated_context=vllm.stated_context(built_config, config.context),
        native_context=native_length,
        shared_context=None if shared == ANY_LENGTH or role == "reward" else shared,
        layers=config.size("num_hidden_layers"),
        hidden_size=config.size("hidden_size"),
        heads=config.heads,
        kv_heads=config.kv_heads if has_heads else 0,
        head_size=config.head_size if has_heads else 0,
        cache=described.cache if described else (),
        latent_size=_latent_size(described),
        vocabulary=checkpoint.embedding[1],
        experts=config.size("num_local_experts") if any(".experts." in name for name in checkpoint.tensors) else 0,
        splits=_splits(checkpoint, items) if role == "model" else (),
        vllm_obstacle=_vllm_obstacle(checkpoint, tokenizer) if role == "model" else None,
        config_digest=shape.config_digest(built_config),
        shape_digest=_shape_digest(built_config, items, tokenizer) if role == "model" else None,
        prequantized=prequantized.profile_name(config.quantization) if config.quantization else None,
        has_chat_template=bool(tokenizer.chat_template),
        merge_version=checkpoint.merge_version,
        adapter=adapter,
        merge_reason=merge_reason,
        needs_transformers=not config.in_table,
        control_tokens=known_control_tokens(usable_tokens, tokenizer.chat_template),
        notes=(*checkpoint.notes, *vocabulary_notes, *_profile_notes(checkpoint, profile)),
    )


def _verified_architecture(checkpoint: Checkpoint) -> Architecture:
    """Returns the architecture as transformers describes it. Raises if the tensors' shapes do not match it."""
    config = checkpoint.config
    described, tensors = config.introspected, checkpoint.tensors
    if config.in_table and not config.is_encoder:
        mismatched = [
            slot.name
            for slot in described.slots
            if slot.name not in (described.head, described.embedding)
            and not (slot.name in tensors and tensors[slot.name].shape == slot.shape)
        ]
        if mismatched:
            names = brief_list(mismatched)
            raise config.refusal(f"does not match the weights in {names}. Upload the config that belongs to them")
    return described


def _vllm_obstacle(checkpoint: Checkpoint, tokenizer: TokenizerInfo) -> str | None:
    if tokenizer.generation_problem:
        return f"vLLM cannot use its generation_config.json ({tokenizer.generation_problem})"
    config = checkpoint.config
    return vllm.incompatibility(config, has_own_head=architecture_of(config).head in checkpoint.tensors)


def _shape_digest(config: dict[str, Any], items: list[ShardItem], tokenizer: TokenizerInfo) -> str | None:
    weights = shape.weights_digest(config, (tensor for item in items for tensor in item.stored))
    return weights and weights + shape.tokenizer_digest(tokenizer.backend, tokenizer.special_tokens)


def _latent_size(described: Architecture | None) -> int:
    sizes = described.sizes if described else {}
    return sizes["kv_lora_rank"] + sizes.get("qk_rope_head_dim", 0) if "kv_lora_rank" in sizes else 0


def _splits(checkpoint: Checkpoint, items: list[ShardItem]) -> tuple[ShardedLayer, ...]:
    """Returns the columns and quantization group size of each layer that tensor parallelism splits by column."""
    splits = set()
    for item in items:
        module, _, suffix = item.name.rpartition(".")
        layer, slot = module.rpartition(".")[2], checkpoint.slots.get(item.name)
        if slot and layer in vllm.SPLIT_LAYERS and suffix in ("weight", "weight_packed") and len(slot.shape) == 2:
            columns = slot.shape[0] if slot.transposed else checkpoint.parameters_in(item.name) // slot.shape[0]
            group = item.scheme.column_multiple if item.scheme else _stored_group_size(checkpoint, module, columns)
            splits.add((layer, columns, group))
    return tuple(ShardedLayer(layer=layer, columns=columns, group=group) for layer, columns, group in sorted(splits))


def _stored_group_size(checkpoint: Checkpoint, module: str, columns: int) -> int:
    """Returns how many columns share a scale in a weight that is already quantized."""
    scales = checkpoint.tensors.get(f"{module}.weight_scale") or checkpoint.tensors.get(f"{module}.weight_scale_inv")
    groups = scales.shape[1] if scales and len(scales.shape) == 2 else 1
    return columns // groups if groups > 1 else 1


def _profile_notes(checkpoint: Checkpoint, profile: Profile) -> list[str]:
    if profile == "none":
        return []
    config, name = checkpoint.config, checkpoint.config.architecture
    if config.quantization:
        stored = prequantized.profile_name(config.quantization)
        note = f"It is already quantized, as {stored}, so {profile} has no effect."
        return [] if profile == stored else [note]
    if not checkpoint.linear:
        return [f"{name} has no Linear layers to quantize, so {profile} leaves it as it is."]
    fused = sum(tensor.elements for tensor in checkpoint.tensors.values() if len(tensor.shape) == 3)
    if fused > _MAX_FUSED_SHARE * checkpoint.parameters:
        return [f"transformers cannot load a {name} with quantized experts, so {profile} leaves them out."]
    return []
