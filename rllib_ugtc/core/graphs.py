"""Steps that are called many times over: as CUDA graphs on a GPU, and from a tape on a CPU."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from rllib_ugtc.core.tape import Tape

Result = TypeVar("Result")

WARM_UP_CALLS = 2
MAX_INPUT = 1 << 20  # numbers; past this, launches are no cost, and a copy of the input would be


class _Recording(NamedTuple, Generic[Result]):
    replay: Callable[[], None]
    slots: list[Tensor]
    result: Result


class Graphed(Generic[Result]):
    """Replays `step(*tensors)`, where launching its kernels would be most of its cost.

    `step` must read and write only its arguments and tensors that stay in place, and never read a
    tensor's value into Python. Its result is overwritten by the next call.
    """

    def __init__(self, step: Callable[..., Result], enabled: bool = True) -> None:
        self.step, self.enabled = step, enabled
        self.calls: dict[object, int] = {}
        self.recordings: dict[object, _Recording[Result]] = {}

    def __call__(self, *tensors: Tensor) -> Result:
        shapes = tuple([tensor.shape for tensor in tensors])
        if (recording := self.recordings.get(shapes)) is None:
            worthwhile = self.enabled and sum(map(Tensor.numel, tensors)) <= MAX_INPUT
            return self._record(shapes, tensors) if worthwhile else self.step(*tensors)
        for slot, tensor in zip(recording.slots, tensors, strict=True):
            slot.copy_(tensor)
        recording.replay()
        return recording.result

    def __getstate__(self) -> dict[str, object]:
        """A copy records anew: these recordings write to the original's tensors."""
        return vars(self) | {"calls": {}, "recordings": {}}

    def _record(self, shapes: object, tensors: tuple[Tensor, ...]) -> Result:
        # Copies from the first call on: a kernel's rounding may follow the layout of its input.
        slots = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
        self.calls[shapes] = self.calls.get(shapes, 0) + 1
        if self.calls[shapes] <= WARM_UP_CALLS:
            return self.step(*slots)
        if slots[0].is_cpu:
            tape = Tape(self.step, slots)
            self.recordings[shapes] = _Recording(tape.replay, slots, tape.result)
            return tape.result
        graph, inference = torch.cuda.CUDAGraph(), torch.is_inference_mode_enabled()
        with (
            torch.inference_mode(False),  # a capture makes tensors that later ones write to
            torch.cuda.device(slots[0].device),
            torch.cuda.graph(graph),
            torch.inference_mode(inference),
        ):
            result = self.step(*slots)
        self.recordings[shapes] = _Recording(graph.replay, slots, result)
        graph.replay()
        return result
