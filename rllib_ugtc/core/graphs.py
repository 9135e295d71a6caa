"""CUDA graphs for steps that are called many times over."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")

WARM_UP_CALLS = 2


class Graphed(Generic[Result]):
    """Replays `step(*tensors)` with one launch, where launches would be its whole cost.

    `step` must read and write only its arguments and tensors that stay in place, and never wait
    for the device. Its result is overwritten by the next call. On a CPU it is simply called.
    """

    def __init__(self, step: Callable[..., Result], enabled: bool = True) -> None:
        self.step, self.enabled = step, enabled
        self.calls: dict[object, int] = {}
        self.graphs: dict[object, tuple[torch.cuda.CUDAGraph, list[Tensor], Result]] = {}

    def __call__(self, *tensors: Tensor) -> Result:
        if not (self.enabled and tensors[0].is_cuda):
            return self.step(*tensors)
        shapes = tuple(tensor.shape for tensor in tensors)
        if shapes not in self.graphs:
            self.calls[shapes] = self.calls.get(shapes, 0) + 1
            if self.calls[shapes] <= WARM_UP_CALLS:
                return self.step(*tensors)
            graph, slots = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in tensors]
            with torch.cuda.device(tensors[0].device), torch.cuda.graph(graph):
                self.graphs[shapes] = graph, slots, self.step(*slots)
        graph, slots, result = self.graphs[shapes]
        for slot, tensor in zip(slots, tensors, strict=True):
            slot.copy_(tensor)
        graph.replay()
        return result
