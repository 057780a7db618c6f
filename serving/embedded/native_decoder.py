"""Llama and its relatives on the native CPU kernels. It imports neither torch nor transformers."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count as count_from
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serving import _kernels
from serving.checkpoint import Checkpoint, Floats
from serving.embedded.decoder import Step, Wanted
from serving.embedded.llama_shape import LlamaShape
from serving.embedded.matrix import ABSENT, PANEL, Matrix, aligned
from submission.errors import RefusedError

# See `_kernels.attention`.
_Place = tuple[int, int, NDArray[np.int32], int]
_EMBEDDING, _NORM = "model.embed_tokens", "model.norm"
_NO_CANDIDATES = np.empty(0, np.int32)


@dataclass(frozen=True)
class _Layer:
    attention_norm: Floats
    query_key_value: Matrix
    attention: tuple[int, int, int, Floats, Floats, Floats, float]
    attention_output: Matrix
    mlp_norm: Floats
    gate_up: Matrix
    down: Matrix


class NativeDecoder:
    """Its memory of a prompt is one array: [layer][keys, values][sequence][head][capacity x width]."""

    chunk = 128

    def __init__(self, checkpoint: Checkpoint, shape: LlamaShape, context: int, threads: int) -> None:
        _kernels.use_threads(threads)
        self._shape = shape
        self.description = f"native kernels on {threads} CPU thread{'s' * (threads != 1)}"
        self.bytes_per_token = shape.layers * 2 * shape.kv_heads * shape.head_width * 4
        table = shape.rotary_table(context)
        # As in transformers, a head that is stored wins over the config's word that it is tied.
        head = _EMBEDDING if shape.tied and "lm_head.weight" not in checkpoint else "lm_head"
        layers = [f"model.layers.{number}" for number in range(shape.layers)]

        def load(module: str) -> Any:
            try:
                if module == _NORM:
                    return checkpoint.weight(f"{module}.weight").floats()
                return _layer(checkpoint, shape, table, module) if module in layers else _matrix(checkpoint, module)
            finally:
                checkpoint.release(module)

        with ThreadPoolExecutor(threads) as pool:
            modules = checkpoint.as_they_arrive([*{_EMBEDDING, head}, *layers, _NORM])
            loaded = {module: pool.submit(load, module) for module in modules}
        self._layers: list[_Layer] = [loaded[module].result() for module in layers]
        self._embedding: Matrix = loaded[_EMBEDDING].result()
        self._head: Matrix = loaded[head].result()
        self._norm: Floats = loaded[_NORM].result()

    def remember(self, earlier: Floats | None, kept: int, capacity: int) -> Floats:
        memory = self._cache(1, capacity)
        if earlier is not None and kept:
            width = self._shape.head_width
            key_floats = _whole_panels(kept) * width
            memory[:, 0, ..., :key_floats] = earlier[:, 0, ..., :key_floats]
            old, new = (cache.reshape(*cache.shape[:-1], width // PANEL, -1)[:, 1] for cache in (earlier, memory))
            new[..., : kept * PANEL] = old[..., : kept * PANEL]
        return memory

    def read(self, memory: Floats, start: int, ids: list[int], wanted: Wanted) -> Floats:
        rows = {"none": 0, "last": 1, "all": len(ids)}[wanted]
        return self._forward(ids, (start, 0, _NO_CANDIDATES, 0), memory, memory, rows)

    def branch(self, memory: Floats, length: int, count: int, steps: int) -> Step:
        own, taken = self._cache(count, steps), count_from()

        def step(running: list[int], ids: list[int]) -> Floats:
            number = next(taken)
            place = (length + number, number, np.array(running, np.int32), count)
            return self._forward(ids, place, memory, own, len(ids))

        return step

    def _cache(self, sequences: int, capacity: int) -> Floats:
        shape = self._shape
        floats = _whole_panels(capacity) * shape.head_width
        return aligned((shape.layers, 2, sequences, shape.kv_heads, floats), zeroed=True)

    def _forward(self, ids: list[int], place: _Place, prompt: Floats, own: Floats, wanted: int) -> Floats:
        """The logits of the last `wanted` tokens."""
        shape, epsilon, first = self._shape, self._shape.epsilon, self._layers[0]
        widths = (shape.hidden, first.query_key_value.rows, shape.heads * shape.head_width)
        normed, projected, mixed = (aligned((len(ids), width)) for width in widths)
        gates, gated = aligned((len(ids), 2 * shape.intermediate)), aligned((len(ids), shape.intermediate))
        state = aligned(normed.shape)
        state[:] = self._embedding.look_up(ids)
        for layer, prompt_cache, own_cache in zip(self._layers, prompt, own, strict=True):
            _kernels.rms_norm(state, layer.attention_norm, epsilon, normed)
            _kernels.linear(layer.query_key_value, normed, projected, False)
            if layer is self._layers[-1]:
                # Of the other tokens, only the keys and values are still needed.
                rest = slice(len(ids) - wanted, None)
                state, normed, mixed, gates, gated = (rows[rest] for rows in (state, normed, mixed, gates, gated))
            _kernels.attention(layer.attention, place, projected, prompt_cache, own_cache, mixed)
            if not len(state):
                return ABSENT
            _kernels.linear(layer.attention_output, mixed, state, True)
            _kernels.rms_norm(state, layer.mlp_norm, epsilon, normed)
            _kernels.linear(layer.gate_up, normed, gates, False)
            _kernels.swiglu(gates, shape.intermediate, gated)
            _kernels.linear(layer.down, gated, state, True)
        logits = aligned((wanted, self._head.rows))
        _kernels.rms_norm(state, self._norm, epsilon, normed)
        _kernels.linear(self._head, normed, logits, False)
        return logits[:, : shape.vocabulary]


def _whole_panels(tokens: int) -> int:
    return -(-max(tokens, 1) // PANEL) * PANEL


def _matrix(checkpoint: Checkpoint, *modules: str) -> Matrix:
    weights = [checkpoint.weight(f"{module}.weight", mapped=True) for module in modules]
    biases = [checkpoint.weight(f"{module}.bias").floats() for module in modules if f"{module}.bias" in checkpoint]
    if len(biases) not in (0, len(modules)):
        raise RefusedError(f"In {checkpoint.folder}, only some of {', '.join(modules)} have a bias.")
    return Matrix.stack(weights, np.concatenate(biases) if biases else ABSENT)


def _layer(checkpoint: Checkpoint, shape: LlamaShape, table: Floats, layer: str) -> _Layer:
    def matrix(*modules: str) -> Matrix:
        return _matrix(checkpoint, *(f"{layer}.{module}_proj" for module in modules))

    def norm(module: str) -> Floats:
        return checkpoint.weight(f"{layer}.{module}.weight").floats()

    normed_heads = checkpoint.config["model_type"] == "qwen3"
    query_norm, key_norm = (norm(f"self_attn.{name}_norm") if normed_heads else ABSENT for name in "qk")
    return _Layer(
        attention_norm=norm("input_layernorm"),
        query_key_value=matrix("self_attn.q", "self_attn.k", "self_attn.v"),
        attention=(shape.heads, shape.kv_heads, shape.head_width, table, query_norm, key_norm, shape.epsilon),
        attention_output=matrix("self_attn.o"),
        mlp_norm=norm("post_attention_layernorm"),
        gate_up=matrix("mlp.gate", "mlp.up"),
        down=matrix("mlp.down"),
    )
