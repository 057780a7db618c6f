"""Lists the tensors of the models in `families` from their sizes. A test checks decoders against transformers."""

from collections.abc import Iterator
from dataclasses import replace

from quantize.architectures.config import ModelConfig
from quantize.architectures.description import HEAD, LAYER, MAX_EXPERTS, Architecture, FusedView, Slot
from quantize.architectures.families import ENCODERS
from quantize.formats.tensors import Tensor


def from_table(config: ModelConfig) -> Architecture:
    prefix, table = ("transformer.", "wte") if config.model_type == "gpt2" else ("model.", "embed_tokens")
    vocabulary, hidden = config.size("vocab_size"), config.size("hidden_size")
    embedding = Slot(f"{prefix}{table}.weight", (vocabulary, hidden))
    is_reward = config.role == "reward"
    head = Slot("score.weight", (config.labels, hidden)) if is_reward else Slot(HEAD, (vocabulary, hidden))
    body = _gpt2(config, hidden) if config.model_type == "gpt2" else _layers(config, hidden)
    # Mixtral's router has one name in vLLM and another in transformers.
    routers = [r"re:.*\.gate$"] if config.model_type in ("mixtral", "qwen3_moe") else []
    tied = not is_reward and config.flag("tie_word_embeddings")
    return Architecture((embedding, *body, head), prefix, embedding.name, head.name, tied, ("lm_head", *routers))


def _layers(config: ModelConfig, hidden: int) -> Iterator[Slot]:
    for layer in range(config.size("num_hidden_layers")):
        yield from _attention(config, f"model.layers.{layer}.self_attn", hidden)
        yield from _feed_forward(config, layer, hidden)
        yield from _norms(config, f"model.layers.{layer}", hidden)
    yield Slot("model.norm.weight", (hidden,))


def _linear(name: str, rows: int, columns: int, bias: bool = False) -> Iterator[Slot]:
    yield Slot(f"{name}.weight", (rows, columns), linear=True)
    if bias:
        yield Slot(f"{name}.bias", (rows,))


def _attention(config: ModelConfig, name: str, hidden: int) -> Iterator[Slot]:
    kind = config.model_type
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    bias = config.flag("attention_bias") and kind not in ("mistral", "mixtral", "phi3", "qwen2")
    widths = {"qkv": queries + 2 * keys} if kind == "phi3" else {"q": queries, "k": keys, "v": keys}
    for part, rows in widths.items():
        yield from _linear(f"{name}.{part}_proj", rows, hidden, bias or kind == "qwen2")
    yield from _linear(f"{name}.o_proj", hidden, queries, bias)
    if kind in ("qwen3", "qwen3_moe", "gemma3_text"):
        yield from (Slot(f"{name}.{part}_norm.weight", (config.head_size,)) for part in "qk")


def _feed_forward(config: ModelConfig, layer: int, hidden: int) -> Iterator[Slot]:
    name, kind, inner = f"model.layers.{layer}", config.model_type, config.size("intermediate_size")
    projections = ("gate_proj", "up_proj", "down_proj")
    if kind == "phi3":
        yield from _linear(f"{name}.mlp.gate_up_proj", 2 * inner, hidden)
        yield from _linear(f"{name}.mlp.down_proj", hidden, inner)
    elif kind == "mixtral":
        yield from _experts(config, f"{name}.block_sparse_moe", ("w1", "w3", "w2"), hidden, inner)
    elif kind == "qwen3_moe" and _is_sparse(config, layer):
        yield from _experts(config, f"{name}.mlp", projections, hidden, config.size("moe_intermediate_size"))
    else:
        yield from _gated_mlp(f"{name}.mlp", projections, hidden, inner, kind == "llama" and config.flag("mlp_bias"))


def _is_sparse(config: ModelConfig, layer: int) -> bool:
    dense = config.document.get("mlp_only_layers")
    return not (isinstance(dense, list) and layer in dense) and (layer + 1) % config.size("decoder_sparse_step") == 0


def _experts(config: ModelConfig, name: str, parts: tuple[str, str, str], hidden: int, inner: int) -> Iterator[Slot]:
    experts = config.size("num_local_experts")
    if experts * config.size("num_hidden_layers") > MAX_EXPERTS:
        raise config.refusal(f"describes more than {MAX_EXPERTS:,} experts in all. Correct it")
    # The loaded model calls the block `mlp`, and fuses all of its experts in two tensors.
    block, size = f"{name.rpartition('.')[0]}.mlp", inner * hidden
    router = FusedView(f"{block}.gate.weight", (experts, hidden), 0, (hidden, 1))
    yield Slot(f"{name}.gate.weight", router.shape, origin=None if name == block else router)
    gate_up = f"{block}.experts.gate_up_proj", (experts, 2 * inner, hidden)
    down = f"{block}.experts.down_proj", (experts, hidden, inner)
    for expert in range(experts):
        origins = (
            FusedView(*gate_up, 2 * expert * size, (hidden, 1)),
            FusedView(*gate_up, (2 * expert + 1) * size, (hidden, 1)),
            FusedView(*down, expert * size, (inner, 1)),
        )
        slots = _gated_mlp(f"{name}.experts.{expert}", parts, hidden, inner)
        yield from (replace(slot, origin=origin) for slot, origin in zip(slots, origins, strict=True))


def _gated_mlp(name: str, parts: tuple[str, str, str], hidden: int, inner: int, bias: bool = False) -> Iterator[Slot]:
    gate, up, down = parts
    yield from _linear(f"{name}.{gate}", inner, hidden, bias)
    yield from _linear(f"{name}.{up}", inner, hidden, bias)
    yield from _linear(f"{name}.{down}", hidden, inner, bias)


def _norms(config: ModelConfig, name: str, hidden: int) -> Iterator[Slot]:
    places = ["input", "post_attention"]
    if config.model_type in ("gemma2", "gemma3_text"):
        places += ["pre_feedforward", "post_feedforward"]
    return (Slot(f"{name}.{place}_layernorm.weight", (hidden,)) for place in places)


def _gpt2(config: ModelConfig, hidden: int) -> Iterator[Slot]:
    """Yields GPT-2's slots. Its projections are Conv1D modules, stored transposed, which no engine loads quantized."""
    inner = config.size("n_inner", 4 * hidden)
    block = {
        "ln_1": (hidden,),
        "attn.c_attn": (hidden, 3 * hidden),
        "attn.c_proj": (hidden, hidden),
        "ln_2": (hidden,),
        "mlp.c_fc": (hidden, inner),
        "mlp.c_proj": (inner, hidden),
    }
    modules = {f"h.{n}.{name}": shape for n in range(config.size("num_hidden_layers")) for name, shape in block.items()}
    yield Slot("transformer.wpe.weight", (config.size("max_position_embeddings"), hidden))
    for name, shape in (modules | {"ln_f": (hidden,)}).items():
        yield Slot(f"transformer.{name}.weight", shape, transposed=len(shape) == 2)
        yield Slot(f"transformer.{name}.bias", shape[-1:])


def encoder_slots(config: ModelConfig, stored: dict[str, Tensor]) -> list[Slot]:
    """Returns an encoder's slots. Encoders vary widely, so each layer is expected to match the stored first one."""
    prefix, hidden = ENCODERS[config.model_type], config.size("hidden_size")
    table = "tok_embeddings" if config.model_type == "modernbert" else "word_embeddings"
    head = "classifier.out_proj.weight" if prefix in ("roberta", "electra") else "classifier.weight"
    slots = [
        Slot(f"{prefix}.embeddings.{table}.weight", (config.size("vocab_size"), config.size("embedding_size", hidden))),
        Slot(head, (config.labels, config.size("pooler_hidden_size", hidden))),
    ]
    for name, tensor in stored.items():
        if (match := LAYER.search(name)) and match[1] == "0":
            before, after = name[: match.start(1)], name[match.end(1) :]
            slots += [Slot(f"{before}{n}{after}", tensor.shape) for n in range(config.size("num_hidden_layers"))]
    return slots
