"""Keeps a float32 model's linear weights in 16 bits on an x86 CPU, where FBGEMM widens them as it multiplies.

A pass of a few tokens is bound by reading the weights, so it takes about half the time. The arithmetic stays in
float32, and nearly all checkpoints are stored in 16 bits, so the logits do not change.
"""

import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

_MIN_WEIGHTS = 2**16  # For a smaller layer, the call overhead outweighs the faster product.
_MAX_RELATIVE_ERROR = 1e-6  # Weights from bfloat16 lose only bits below 2⁻²⁴. True float32 ones lose 2e-4.
_CHECKED_AT_ONCE = 2**17  # So that the temporary copies stay in the CPU's cache.


class HalfWeightLinear(nn.Linear):
    packed: Any
    original: weakref.ref[Tensor]  # The float32 weight, which stays alive only if it is tied to the embeddings.

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() < 2 or not input.numel():
            return super().forward(input)
        output: Tensor = torch.ops.quantized.linear_dynamic_fp16.default(input, self.packed)
        return output

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The float32 weight, which a few models and adapters read.

        Unpacking it turns the layer back into an nn.Linear, so that it never holds both forms.
        """
        return _unpack(self) if (tied := self.original()) is None else tied


def store_weights_in_16_bits(model: nn.Module) -> bool:
    """Packs each large linear layer that loses nothing by it, and returns whether there was one."""
    if "fbgemm" not in torch.backends.quantized.supported_engines:  # It needs AVX2.
        return False
    layers = [layer for layer in model.modules() if type(layer) is nn.Linear and _fits_in_half(layer.weight)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # FBGEMM packs on one thread.
        list(pool.map(_pack, layers))
    return bool(layers)


@torch.no_grad()
def _fits_in_half(weight: Tensor) -> bool:
    is_plain = type(weight) is nn.Parameter and weight.is_cpu and weight.dtype is torch.float32
    if not is_plain or weight.numel() < _MIN_WEIGHTS:
        return False
    squared_error = squared_norm = 0.0
    for values in weight.flatten().split(_CHECKED_AT_ONCE):
        errors = values.half().float().sub_(values)
        squared_error += float(errors @ errors)
        squared_norm += float(values @ values)
    return squared_error < _MAX_RELATIVE_ERROR**2 * squared_norm  # Strict, since both sides may be infinite.


def _pack(layer: Any) -> None:
    bias = None if layer.bias is None else layer.bias.detach()
    layer.packed = torch.ops.quantized.linear_prepack_fp16(layer.weight.detach(), bias)
    layer.original = weakref.ref(layer.weight)
    del layer.weight
    layer.__class__ = HalfWeightLinear  # Changing the class keeps the layer's hooks, and its place in an adapter.


def _unpack(layer: Any) -> Tensor:
    weight = nn.Parameter(torch.ops.quantized.linear_unpack_fp16(layer.packed)[0].float(), requires_grad=False)
    del layer.packed, layer.original
    layer.__class__ = nn.Linear
    layer.weight = weight
    return weight
