"""The arithmetic of a layer, each piece through the fastest kernel that torch has for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from rllib_ugtc.core.specs import Activation

_ONEDNN = torch.backends.mkldnn.is_available()
_MINUS_ONE = torch.tensor(-1.0)
_aten = torch.ops.aten


def matmul(
    a: Tensor, b: Tensor, *, bias: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """a @ b + bias, for [members, rows, inner] and [members, inner, columns]."""
    _, rows, inner = a.shape
    columns = b.shape[2]
    if rows * inner * columns >= 1 << 21 and _suits_onednn(a, b, (rows, inner, columns)):
        linear = torch.ops.mkldnn._linear_pointwise.default
        parts = [linear(x, _dense(y.T), None, "none", [], "") for x, y in zip(a, b, strict=True)]
        product = parts[0][None] if len(parts) == 1 else torch.stack(parts)
        if bias is not None:
            product += bias
        return product if out is None else out.copy_(product)
    return torch.bmm(a, b, out=out) if bias is None else torch.baddbmm(bias, a, b, out=out)


def _dense(matrix: Tensor) -> Tensor:
    # Given gaps between rows or columns, oneDNN falls back to a kernel 100 times slower.
    return matrix if matrix.T.is_contiguous() else matrix.contiguous()


def _suits_onednn(a: Tensor, b: Tensor, sizes: tuple[int, ...]) -> bool:
    # oneDNN doubles the speed of wide layers on AMD processors. It compiles and keeps a kernel
    # for each shape, so ragged ones are left to the usual route. It has no autograd formula.
    plain = a.is_cpu and a.dtype == torch.float32 and not (a.requires_grad or b.requires_grad)
    return _ONEDNN and plain and all(size >= 64 and size % 4 == 0 for size in sizes)


def _tanh_(x: Tensor) -> Tensor:
    if x.numel() < 1024 or x.requires_grad or not x.is_cpu:
        return x.tanh_()
    # tanh(x) = 2 sigmoid(2x) - 1, and torch's sigmoid is several times faster than its tanh.
    return torch.add(_MINUS_ONE, x.add_(x).sigmoid_(), alpha=2, out=x)


class Nonlinearity(NamedTuple):
    apply_: Callable[[Tensor], Tensor]  # in place
    backward: Callable[
        [Tensor, Tensor], Tensor
    ]  # of the gradient, which it may reuse, and the output


NONLINEARITIES: dict[Activation, Nonlinearity] = {
    "tanh": Nonlinearity(_tanh_, _aten.tanh_backward.default),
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
