"""NumPy code on tensors, where a tape can see it. A tape calls it anew, so it may branch."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar

import torch
from torch import Tensor

type Listener = Callable[[Callable[..., object], tuple[Tensor, ...]], object]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def listening(listener: Listener) -> AbstractContextManager[object]:
    return _listener.set(listener)


def viewable(x: Tensor) -> bool:
    """Whether NumPy may stand in for torch. An export and autograd must see torch's own kernels."""
    return type(x) is Tensor and x.is_cpu and not x.requires_grad and x.dtype != torch.bfloat16


def call_numpy(function: Callable[..., object], *tensors: Tensor) -> Tensor:
    """Call `function` on the tensors' arrays. It writes to the last, which is returned."""
    if listener := _listener.get():
        listener(function, tensors)  # which makes the call
    else:
        function(*[tensor.numpy() for tensor in tensors])
    return tensors[-1]
