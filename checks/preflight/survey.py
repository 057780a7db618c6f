"""The facts of a checkpoint, from the same reading and layout that its build will use."""

from tokenizers import Tokenizer

from checks.preflight.control_tokens import known_control_tokens
from quantize.checkpoint import Checkpoint, read_checkpoint
from quantize.config import DECODERS
from quantize.layout import Layout, lay_out
from quantize.native import native_context
from quantize.tensors import FLOATS, shown
from storage.source import Source
from submission.errors import RefusedError
from submission.facts import ModelFacts, Split
from submission.spec import Profile, Role

# The layers that vLLM splits by columns. Those that feed them are split by rows, at the same places.
_SPLIT_LAYERS = ("o_proj", "down_proj", "w2", "c_proj")


def survey(source: Source, profile: Profile, role: Role) -> ModelFacts:
    checkpoint = read_checkpoint(source, role, thorough=False)
    _check_tokenizer_loads(source.label, checkpoint)
    layout = lay_out(checkpoint, "none" if role == "reward" else profile)
    config, notes = checkpoint.config, checkpoint.notes
    if role == "model" and profile != "none" and not checkpoint.linear:
        notes = [*notes, f"{config.architecture} has no Linear layers to quantize, so {profile} leaves it as it is."]
    decoder = config.model_type in DECODERS
    return ModelFacts(
        commit=source.commit,
        architecture=config.architecture,
        parameters=checkpoint.parameters,
        source_bytes=layout.source_bytes,
        artifact_bytes=layout.size,
        dtype=FLOATS[checkpoint.dtype],
        unquantized_parameters=sum(
            item.tensor.elements for shard in layout.shards for item in shard.items if not item.scheme
        ),
        context=config.context,
        native_context=native_context(config.document),
        layers=config.size("num_hidden_layers"),
        hidden_size=config.size("hidden_size"),
        heads=config.heads,
        kv_heads=config.kv_heads if decoder else 0,
        head_size=config.head_size if decoder else 0,
        vocabulary=config.size("vocab_size"),
        experts=config.size("num_local_experts") if any(".experts." in name for name in checkpoint.tensors) else 0,
        splits=_splits(layout) if role == "model" else (),
        control_tokens=known_control_tokens(checkpoint.tokenizer.ids, checkpoint.tokenizer.chat_template),
        notes=tuple(notes),
    )


def _splits(layout: Layout) -> tuple[Split, ...]:
    found = set()
    for item in (item for shard in layout.shards for item in shard.items):
        layer = item.name.removesuffix(".weight").rpartition(".")[2]
        if layer in _SPLIT_LAYERS:
            # GPT-2's are stored transposed.
            columns = item.tensor.shape[0 if layer == "c_proj" else 1]
            found.add((layer, columns, item.scheme.column_multiple if item.scheme else 1))
    return tuple(Split(layer=layer, columns=columns, group=group) for layer, columns, group in sorted(found))


def _check_tokenizer_loads(label: str, checkpoint: Checkpoint) -> None:
    if data := checkpoint.files.get("tokenizer.json"):
        try:
            Tokenizer.from_buffer(data)
        except BaseException as error:
            # A panic in the library's Rust is no Exception.
            if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                raise
            raise RefusedError(
                f"{label}: tokenizer.json does not load ({shown(str(error).rpartition('buffer: ')[2])}). "
                "Copy the tokenizer files from the base model."
            ) from None
