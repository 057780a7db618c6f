"""Applies an unmerged LoRA to a transformers model, one forward pass at a time."""

from collections.abc import Callable
from contextlib import ExitStack
from copy import copy
from functools import partial
from typing import Any, Self

import torch

from serving.engines.lora import LoraWeights


class AdaptableDecoder:
    """The base class of the decoders that run a transformers model."""

    _model: Any
    _hooks: tuple[tuple[torch.nn.Module, Callable[..., torch.Tensor]], ...] = ()

    def with_adapter(self, weights: LoraWeights) -> Self:
        adapted, hooks = copy(self), []
        for module, pair in weights.matrices.items():
            a, b = (torch.tensor(each.floats()).to(self._model.device, self._model.dtype) for each in pair)
            hooks.append((self._model.get_submodule(module), partial(_add_product, a, b)))
        adapted._hooks = tuple(hooks)
        return adapted

    def _call_model(self, **arguments: Any) -> Any:
        with ExitStack() as registered:
            for module, hook in self._hooks:
                registered.enter_context(module.register_forward_hook(hook))
            return self._model(**arguments)


def _add_product(
    a: torch.Tensor, b: torch.Tensor, _: torch.nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor
) -> torch.Tensor:
    return output + inputs[0] @ a.T @ b.T
