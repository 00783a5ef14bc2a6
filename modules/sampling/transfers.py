"""Moves values between the host and the logits' device. On CUDA, only `HostCopy.wait` synchronizes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

_MIN_COLUMNS_TO_COMPACT = 512


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    if device.type == "cpu":
        return tensor
    # A copy from unpinned memory would wait for the forward pass.
    # MPS has no pinned memory, and could read the array after it is freed, so there the copy blocks.
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=device.type != "mps")


def column(values: Sequence[float], like: Tensor, dtype: DTypeLike = np.float32) -> Tensor:
    """One value for each row of `like`, on its device."""
    return upload(np.array(values, dtype)[:, None], like.device)


def select_rows(scores: Tensor, rows: Sequence[int]) -> Tensor:
    """`rows` must be ascending. If they are all the rows, this returns `scores` itself."""
    return scores if len(rows) == len(scores) else scores.index_select(0, upload(np.array(rows), scores.device))


def live_columns(scores: Tensor) -> Tensor | None:
    """The columns that some row allows, or None if leaving out the others would not save time.

    It saves time only on a CPU. On a GPU, a result whose size depends on the data forces a synchronization.
    """
    if not scores.is_cpu or scores.shape[1] < _MIN_COLUMNS_TO_COMPACT:
        return None
    is_live = scores.numpy().max(0) > -np.inf
    return torch.from_numpy(np.flatnonzero(is_live)) if 2 * np.count_nonzero(is_live) < len(is_live) else None


class HostCopy:
    """Collects small tensors, and brings them all to the host in one transfer."""

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        self._values: list[Any] = []

    def add(self, tensor: Tensor) -> Callable[[], Any]:
        """Takes float32, integers or booleans. After `wait`, calling the result gives them as lists."""
        index = len(self._tensors)
        self._tensors.append(tensor)
        return lambda: self._values[index]

    def wait(self) -> None:
        if all(tensor.is_cpu for tensor in self._tensors):
            self._values = [tensor.tolist() for tensor in self._tensors]
            return
        words = [each.view(torch.int32) if each.is_floating_point() else each.int() for each in self._tensors]
        rest = torch.cat([each.flatten() for each in words]).cpu().numpy()
        for tensor in self._tensors:
            part, rest = rest[: tensor.numel()], rest[tensor.numel() :]
            part = part.view(np.float32) if tensor.is_floating_point() else part
            self._values.append(part.reshape(tensor.shape).tolist())
