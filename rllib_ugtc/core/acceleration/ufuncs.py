"""NumPy functions on tensors, where a tape can see them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar

import numpy as np
from torch import Tensor

type Listener = Callable[[np.ufunc, Tensor], object]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def listening(listener: Listener) -> AbstractContextManager[object]:
    return _listener.set(listener)


def apply_ufunc_(ufunc: np.ufunc, x: Tensor) -> Tensor:
    if listener := _listener.get():
        listener(ufunc, x)
    ufunc(array := x.numpy(), array)
    return x
