"""Steps that are called many times over: as CUDA graphs on a GPU, and from a tape on a CPU."""

import logging
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rllib_ugtc.core.acceleration.ufuncs import call_numpy

WARM_UP_CALLS = 2
MAX_INPUT = 1 << 20  # numbers; past this, launches are no cost, and a copy of the input would be

logger = logging.getLogger(__name__)


class _Recording[Result](NamedTuple):
    replay: Callable[[], None]
    slots: list[Tensor]
    result: Result


class Graphed[Result]:
    """Replays `step(*tensors)`, where launching its kernels would be most of its cost.

    `step` must read and write only its arguments and tensors that stay in place, and never read a
    tensor's value into Python. Its result is overwritten by the next call.

    A tape is used only after it has matched the eager step, bit for bit, on the next call's inputs.
    If it does not, or cannot be made, the step stays eager.
    """

    def __init__(self, step: Callable[..., Result], enabled: bool = True) -> None:
        self.step, self.enabled, self.replayable = step, enabled, True
        # Each by the shapes of the inputs.
        self.calls: dict[object, int] = {}
        self.unchecked: dict[object, tuple[Any, list[Tensor]]] = {}  # a tape and its slots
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
        return vars(self) | {"calls": {}, "unchecked": {}, "recordings": {}}

    def _record(self, shapes: object, tensors: tuple[Tensor, ...]) -> Result:
        # Copies from the first call on: a kernel's rounding may follow the layout of its input.
        slots = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
        self.calls[shapes] = self.calls.get(shapes, 0) + 1
        if self.calls[shapes] <= WARM_UP_CALLS or not self.replayable:
            return self.step(*slots)
        if not slots[0].is_cpu:
            return self._capture(shapes, slots)
        if shapes in self.unchecked:
            return self._check(shapes, slots)
        if (kind := _tape_class()) is None:
            return self.step(*slots)
        tape = kind(self.step, slots)
        try:
            tape.bind()
            self.unchecked[shapes] = tape, slots
        except Exception as error:
            self._stay_eager(repr(error))
        return tape.result

    def _check(self, shapes: object, inputs: list[Tensor]) -> Result:
        """Take the step eagerly, and keep the tape if it would have done the same."""
        tape, slots = self.unchecked.pop(shapes)
        for slot, tensor in zip(slots, inputs, strict=True):
            slot.copy_(tensor)
        try:
            replayed = tape.rehearse()
        except Exception as error:
            self._stay_eager(repr(error))
            return self.step(*inputs)
        result = self.step(*inputs)
        eager = tape.outcome(result)
        if len(eager) == len(replayed) and all(map(torch.equal, eager, replayed, strict=False)):
            self.recordings[shapes] = _Recording(tape.replay, slots, tape.result)
        else:
            self._stay_eager("its replay gave another result")
        return result

    def _stay_eager(self, cause: str) -> None:
        self.replayable = False
        logger.warning("a step cannot be taped (%s), and runs eagerly: slower, but the same", cause)

    def _capture(self, shapes: object, slots: list[Tensor]) -> Result:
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


@cache
def _tape_class() -> Any:
    """`Tape`, if this torch has the private names that it needs. It is tried first on a step that
    may safely break off half done."""
    try:
        kind = import_module(f"{__package__}.tape").Tape
        with torch.inference_mode():
            tape = kind(lambda x: call_numpy(np.exp, x, x).double().add_(1), [torch.zeros(2)])
            tape.bind()
            tape.rehearse()
    except Exception as error:
        logger.warning(
            "torch %s cannot tape steps (%r), so they run eagerly: slower, but the same",
            *(torch.__version__, error),
        )
        return None
    return kind
