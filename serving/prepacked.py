"""Linear layers whose weights oneDNN lays out once, which saves a quarter of each product with few tokens."""

import torch

_USUAL_TOKENS = 8


class _Prepacked(torch.nn.Module):
    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight, _USUAL_TOKENS)
        self.bias, self.in_features, self.out_features = linear.bias, linear.in_features, linear.out_features

    @property
    def weight(self) -> torch.Tensor:
        """Some models read it themselves. That layer goes back to the usual layout, so that it is not held twice."""
        self._weight = self._weight.to_dense()
        plain: torch.Tensor = self._weight
        return plain

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        if not self._weight.is_mkldnn:
            return torch.nn.functional.linear(tokens, self._weight, self.bias)
        output: torch.Tensor = torch.ops.mkldnn._linear_pointwise(tokens, self._weight, self.bias, "none", [], "")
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
