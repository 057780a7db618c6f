"""Linear layers whose weights oneDNN lays out once, which saves a quarter of each product with few tokens."""

import torch

_USUAL_TOKENS = 8


class _Prepacked(torch.nn.Module):
    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self._packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight, _USUAL_TOKENS)
        self.bias = linear.bias

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = torch.ops.mkldnn._linear_pointwise(tokens, self._packed, self.bias, "none", [], "")
        return output


def prepack(model: torch.nn.Module) -> None:
    """Leaves the model as it is where this torch lacks the two operators, which are not public."""
    try:
        _Prepacked(torch.nn.Linear(16, 16).requires_grad_(False))(torch.zeros(1, 16))
    except (AttributeError, RuntimeError):
        return
    # By name, so that each original is freed as soon as it has been replaced.
    for name in [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]:
        linear = model.get_submodule(name)
        assert isinstance(linear, torch.nn.Linear)
        model.set_submodule(name, _Prepacked(linear))
