"""The decoder that runs Llama and its relatives on the native CPU kernels, without torch or transformers."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from serving import _kernels
from serving.artifacts.checkpoint import ArtifactCheckpoint, Floats
from serving.engines.embedded.decoder import DecodeStep, WantedLogits
from serving.engines.embedded.llama_shape import LlamaShape
from serving.engines.embedded.matrix import EMPTY, PANEL, PackedMatrix, aligned
from serving.engines.embedded.native_adapter import PackedLora
from serving.engines.lora import LoraWeights
from submission.errors import RefusedError

# The `positions` argument of `_kernels.attention`.
_Positions = tuple[int, int, NDArray[np.int32], int]
_EMBEDDING, _NORM = "model.embed_tokens", "model.norm"
_NO_CANDIDATES = np.empty(0, np.int32)


@dataclass(frozen=True)
class _LlamaLayer:
    attention_norm: Floats
    query_key_value: PackedMatrix
    attention: tuple[int, int, int, Floats, Floats, Floats, float]  # the `layer` argument of `_kernels.attention`
    attention_output: PackedMatrix
    mlp_norm: Floats
    gate_up: PackedMatrix
    down: PackedMatrix
    # An adapter's additions to the four matrices, in their order.
    lora: tuple[PackedLora | None, ...] = (None,) * 4


class NativeDecoder:
    """Keeps the KV cache in one array: [layer][keys, values][sequence][head][capacity x width]."""

    prefill_chunk = 128

    def __init__(self, checkpoint: ArtifactCheckpoint, shape: LlamaShape, context: int, threads: int) -> None:
        _kernels.use_threads(threads)
        self._shape = shape
        self.description = f"native kernels on {threads} CPU thread{'s' * (threads != 1)}"
        self.bytes_per_token = shape.layers * 2 * shape.kv_heads * shape.head_width * 4
        rotary = shape.rotary_table(context)
        # As in transformers, a stored lm_head is used even if the config says that it is tied.
        head = _EMBEDDING if shape.tied and "lm_head.weight" not in checkpoint else "lm_head"
        layers = [f"model.layers.{number}" for number in range(shape.layers)]

        def load(module: str) -> Any:
            try:
                if module == _NORM:
                    return checkpoint.weight(f"{module}.weight").floats()
                if module in layers:
                    return _load_layer(checkpoint, shape, rotary, module)
                return _load_matrix(checkpoint, module)
            finally:
                checkpoint.release(module)

        with ThreadPoolExecutor(threads) as pool:
            modules = checkpoint.iter_ready([*{_EMBEDDING, head}, *layers, _NORM])
            loaded = {module: pool.submit(load, module) for module in modules}
        self._layers: list[_LlamaLayer] = [loaded[module].result() for module in layers]
        self._embedding: PackedMatrix = loaded[_EMBEDDING].result()
        self._head: PackedMatrix = loaded[head].result()
        self._norm: Floats = loaded[_NORM].result()

    def with_adapter(self, weights: LoraWeights) -> Self:
        shape, adapted = self._shape, copy(self)
        queries, keys = shape.heads * shape.head_width, shape.kv_heads * shape.head_width
        matrices = (
            {"self_attn.q": queries, "self_attn.k": keys, "self_attn.v": keys},
            {"self_attn.o": shape.hidden},
            {"mlp.gate": shape.intermediate, "mlp.up": shape.intermediate},
            {"mlp.down": shape.hidden},
        )

        def pack(number: int, outputs: dict[str, int]) -> PackedLora | None:
            return PackedLora.pack(weights, {f"model.layers.{number}.{m}_proj": n for m, n in outputs.items()})

        adapted._layers = [
            replace(layer, lora=tuple(pack(number, outputs) for outputs in matrices))
            for number, layer in enumerate(self._layers)
        ]
        return adapted

    def new_cache(self, prefix: Floats | None, reused: int, capacity: int) -> Floats:
        cache = self._allocate_cache(1, capacity)
        if prefix is not None and reused:
            width = self._shape.head_width
            key_floats = _round_up_to_panels(reused) * width
            cache[:, 0, ..., :key_floats] = prefix[:, 0, ..., :key_floats]
            old, new = (array.reshape(*array.shape[:-1], width // PANEL, -1)[:, 1] for array in (prefix, cache))
            new[..., : reused * PANEL] = old[..., : reused * PANEL]
        return cache

    def prefill(self, cache: Floats, start: int, ids: list[int], wanted: WantedLogits) -> Floats:
        rows = {"none": 0, "last": 1, "all": len(ids)}[wanted]
        return self._forward(ids, (start, 0, _NO_CANDIDATES, 0), cache, cache, rows)

    def start_decoding(self, cache: Floats, length: int, count: int, steps: int) -> DecodeStep:
        generated, step_counter = self._allocate_cache(count, steps), itertools.count()

        def step(running: list[int], ids: list[int]) -> Floats:
            number = next(step_counter)
            positions = (length + number, number, np.array(running, np.int32), count)
            return self._forward(ids, positions, cache, generated, len(ids))

        return step

    def _allocate_cache(self, sequences: int, capacity: int) -> Floats:
        shape = self._shape
        floats = _round_up_to_panels(capacity) * shape.head_width
        return aligned((shape.layers, 2, sequences, shape.kv_heads, floats), zeroed=True)

    def _forward(self, ids: list[int], positions: _Positions, prompt: Floats, generated: Floats, wanted: int) -> Floats:
        """Returns the logits of the last `wanted` tokens."""
        shape, epsilon, first = self._shape, self._shape.epsilon, self._layers[0]
        widths = (shape.hidden, first.query_key_value.rows, shape.heads * shape.head_width)
        normed, projected, attended = (aligned((len(ids), width)) for width in widths)
        gates, gated = aligned((len(ids), 2 * shape.intermediate)), aligned((len(ids), shape.intermediate))
        state = aligned(normed.shape)
        state[:] = self._embedding.look_up(ids)
        for layer, prompt_cache, candidate_cache in zip(self._layers, prompt, generated, strict=True):
            _kernels.rms_norm(state, layer.attention_norm, epsilon, normed)
            _linear(layer.query_key_value, layer.lora[0], normed, projected, False)
            if layer is self._layers[-1]:
                # In the last layer, the other tokens contribute only their keys and values.
                rest = slice(len(ids) - wanted, None)
                state, normed, attended, gates, gated = (rows[rest] for rows in (state, normed, attended, gates, gated))
            _kernels.attention(layer.attention, positions, projected, prompt_cache, candidate_cache, attended)
            if not len(state):
                return EMPTY
            _linear(layer.attention_output, layer.lora[1], attended, state, True)
            _kernels.rms_norm(state, layer.mlp_norm, epsilon, normed)
            _linear(layer.gate_up, layer.lora[2], normed, gates, False)
            _kernels.swiglu(gates, shape.intermediate, gated)
            _linear(layer.down, layer.lora[3], gated, state, True)
        logits = aligned((wanted, self._head.rows))
        _kernels.rms_norm(state, self._norm, epsilon, normed)
        _kernels.linear(self._head, normed, logits, False)
        return logits[:, : shape.vocabulary]


def _linear(matrix: PackedMatrix, lora: PackedLora | None, inputs: Floats, outputs: Floats, adds: bool) -> None:
    if lora:
        _kernels.linear(matrix, inputs, outputs, adds, lora)
    else:
        _kernels.linear(matrix, inputs, outputs, adds)


def _round_up_to_panels(tokens: int) -> int:
    return -(-max(tokens, 1) // PANEL) * PANEL


def _load_matrix(checkpoint: ArtifactCheckpoint, *modules: str) -> PackedMatrix:
    weights = [checkpoint.weight(f"{module}.weight", mapped=True) for module in modules]
    biases = [checkpoint.weight(f"{module}.bias").floats() for module in modules if f"{module}.bias" in checkpoint]
    if len(biases) not in (0, len(modules)):
        raise RefusedError(f"In {checkpoint.folder}, only some of {', '.join(modules)} have a bias.")
    return PackedMatrix.stack(weights, np.concatenate(biases) if biases else EMPTY)


def _load_layer(checkpoint: ArtifactCheckpoint, shape: LlamaShape, rotary: Floats, layer: str) -> _LlamaLayer:
    def matrix(*modules: str) -> PackedMatrix:
        return _load_matrix(checkpoint, *(f"{layer}.{module}_proj" for module in modules))

    def norm(module: str) -> Floats:
        return checkpoint.weight(f"{layer}.{module}.weight").floats()

    normed_heads = checkpoint.config["model_type"] == "qwen3"
    query_norm, key_norm = (norm(f"self_attn.{name}_norm") if normed_heads else EMPTY for name in "qk")
    return _LlamaLayer(
        attention_norm=norm("input_layernorm"),
        query_key_value=matrix("self_attn.q", "self_attn.k", "self_attn.v"),
        attention=(shape.heads, shape.kv_heads, shape.head_width, rotary, query_norm, key_norm, shape.epsilon),
        attention_output=matrix("self_attn.o"),
        mlp_norm=norm("post_attention_layernorm"),
        gate_up=matrix("mlp.gate", "mlp.up"),
        down=matrix("mlp.down"),
    )
