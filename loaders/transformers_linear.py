"""On some CPUs, W·xᵀ takes half the time of x·Wᵀ for a few rows. This measures both, and uses the better."""

import time
from collections.abc import Callable, Sequence
from itertools import cycle

import torch
from torch import Tensor, nn

_FEWEST_WEIGHTS = 2**16  # Below this, the call costs more than the product.
_ROWS = range(2, 129)  # One row is the same product either way, and for many both are at their best.
_TRIAL_ROWS = (4, 32)
_NUM_TRIALS = 9
_WORTH_IT = 0.9


class _FlippedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        is_few = input.numel() // self.in_features in _ROWS
        return _flipped(self, input) if is_few else super().forward(input)


def tune_linear_layers(model: nn.Module) -> None:
    layers = [
        layer
        for layer in model.modules()
        if type(layer) is nn.Linear
        and type(layer.weight) is nn.Parameter
        and (layer.weight.is_cpu and layer.weight.dtype is torch.float32 and layer.weight.numel() >= _FEWEST_WEIGHTS)
    ]
    if layers and _flipping_pays(layers):
        for layer in layers:
            layer.__class__ = _FlippedLinear  # It keeps its weights, and their ties.


def _flipped(layer: nn.Linear, input: Tensor) -> Tensor:
    product = torch.mm(layer.weight, input.reshape(-1, layer.in_features).T).T.contiguous()
    if layer.bias is not None:
        product += layer.bias
    return product.view(*input.shape[:-1], layer.out_features)


@torch.inference_mode()
def _flipping_pays(layers: Sequence[nn.Linear]) -> bool:
    # In turn, so that each product reads its weights from memory, as it does in a pass.
    shape = layers[len(layers) // 2].weight.shape
    alike = cycle(layer for layer in layers if layer.weight.shape == shape)

    def seconds(product: Callable[[nn.Linear, Tensor], Tensor], rows: Tensor) -> float:
        layer, began = next(alike), time.perf_counter()
        product(layer, rows)
        return time.perf_counter() - began

    ratios = [
        seconds(_flipped, rows) / seconds(nn.Linear.forward, rows)
        for rows in (torch.ones(num_rows, shape[1]) for num_rows in _TRIAL_ROWS)
        for _ in range(_NUM_TRIALS)
    ]
    return sorted(ratios)[len(ratios) // 2] < _WORTH_IT
