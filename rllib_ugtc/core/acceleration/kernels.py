"""The arithmetic of a layer, each piece through the fastest kernel at hand."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rllib_ugtc.core.acceleration.ufuncs import call_numpy, viewable
from rllib_ugtc.core.specs import Activation

_ONEDNN = torch.backends.mkldnn.is_available()
# Any other processor would emulate it, more slowly than it computes in float32.
HAS_BFLOAT16 = _ONEDNN and torch.cpu._is_avx512_bf16_supported()
_aten = torch.ops.aten

# A product with fewer multiplications, or a shorter side, does not repay a call to oneDNN.
_WORK = 1 << 21
_SIDE = 24


class Rounding(IntEnum):
    """Which of a network's large matrix products may be taken in bfloat16, at twice the speed.
    Weights, activations and thin layers, the output among them, always stay float32."""

    NONE = 0
    GRADIENTS = 1
    ALL = 2

    def allowed(self, bfloat16: bool) -> Rounding:
        return self if bfloat16 else Rounding.NONE


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    rounded: bool = False,
) -> Tensor:
    """a @ b + bias, for [members, rows, inner] and [members, inner, columns]."""
    members, rows, inner = a.shape
    columns = b.shape[2]
    work = rows * inner * columns
    if (
        _exporting(b)
        or members * work <= _WORK
        or min(rows, inner, columns) < _SIDE
        or not _plain(a, b)
    ):
        return _bmm(a, b, bias, out)
    if rounded and HAS_BFLOAT16:
        product = torch.bmm(a.bfloat16(), b.bfloat16())
    # oneDNN doubles the speed of wide layers on AMD processors. It compiles and keeps a kernel
    # for each shape, so batches of ragged length are left to the usual route.
    elif _ONEDNN and work > _WORK and columns % 4 == 0:
        linear = torch.ops.mkldnn._linear_pointwise.default
        parts = [linear(x, _dense(y.T), None, "none", [], "") for x, y in zip(a, b, strict=True)]
        product = parts[0][None] if len(parts) == 1 else torch.stack(parts)
    else:
        return _bmm(a, b, bias, out)
    product = product.float() if out is None else out.copy_(product)
    return product if bias is None else product.add_(bias)


def _bmm(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    return torch.bmm(a, b, out=out) if bias is None else torch.baddbmm(bias, a, b, out=out)


def _exporting(x: Tensor) -> bool:
    """An export must see torch's plain kernels, whatever the size of the batch."""
    return type(x) is not Tensor


def _plain(a: Tensor, b: Tensor) -> bool:
    # oneDNN's product has no autograd formula.
    differentiated = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    return a.is_cpu and a.dtype == torch.float32 and not differentiated


def _dense(matrix: Tensor) -> Tensor:
    # Given gaps between rows or columns, oneDNN falls back to a kernel 100 times slower.
    return matrix if matrix.T.is_contiguous() else matrix.contiguous()


def _tanh_(x: Tensor) -> Tensor:
    return call_numpy(np.tanh, x, x) if viewable(x) else x.tanh_()  # ten times as fast


class Nonlinearity(NamedTuple):
    apply_: Callable[[Tensor], Tensor]  # in place
    backward: Callable[
        [Tensor, Tensor], Tensor
    ]  # of the gradient, which it may reuse, and the output


NONLINEARITIES: dict[Activation, Nonlinearity] = {
    "tanh": Nonlinearity(_tanh_, lambda g, y: _aten.tanh_backward.grad_input(g, y, grad_input=g)),
    "relu": Nonlinearity(
        torch.relu_, lambda g, y: _aten.threshold_backward.grad_input(g, y, 0, grad_input=g)
    ),
    "elu": Nonlinearity(
        torch.nn.functional.elu_, lambda g, y: _aten.elu_backward.default(g, 1, 1, 1, True, y)
    ),
}


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Run torch on `count` threads, then hand the caller's own setting back."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
