"""The CPU's counterpart of a CUDA graph: a step's kernels, noted once and then called in a row.

On small networks most of a step's time goes to Python, to views, to allocation and to wrapping
numbers in tensors. A tape does all that once. It calls the same kernels on the same layouts, so
its results are the step's own, bit for bit.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

Result = TypeVar("Result")

_ARITHMETIC = {"add", "sub", "mul", "div"}


class _Call(NamedTuple):
    op: OpOverload | np.ufunc
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    made: tuple[Tensor, ...]  # what it allocated


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would spend a second on importing it

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Under inference mode, ops such as `to` arrive whole, and may or may not be views.
        with self:
            result = op.decompose(*args, **kwargs) if _is_composite(op) else NotImplemented
        if result is not NotImplemented:
            return result
        result = op(*args, **kwargs)
        if op._schema.is_mutable:
            self.calls.append(_Call(op, args, kwargs, ()))
        elif not (made := tuple(_tensors(result))):
            raise RuntimeError(f"a step on tape must not read a tensor's value, as {op} does")
        elif _home(made[0]) not in map(_home, _tensors(args)):
            self.calls.append(_Call(op, args, kwargs, made))
        return result


class Tape(Generic[Result]):
    """Runs `step(*slots)` once; `replay` then does the same to whatever the slots hold."""

    def __init__(self, step: Callable[..., Result], slots: list[Tensor]) -> None:
        with _Recorder() as recorder:
            self.result = step(*slots)
        calls = _share_memory(recorder.calls, kept=set(map(_home, _tensors(self.result))))
        self._kernels = [_bind(*call) for call in calls]

    def replay(self) -> None:
        for kernel in self._kernels:
            kernel()


def apply_ufunc_(ufunc: np.ufunc, x: Tensor) -> Tensor:
    """A NumPy function in place, where a tape would otherwise not see it."""
    if isinstance(recorder := _get_current_dispatch_mode(), _Recorder):
        recorder.calls.append(_Call(ufunc, (x,), {}, ()))
    ufunc(array := x.numpy(), array)
    return x


def _is_composite(op: OpOverload) -> bool:
    return op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)


def _tensors(nest: Any) -> Iterator[Tensor]:
    return (leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor))


def _home(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _share_memory(calls: list[_Call], kept: set[int]) -> list[_Call]:
    """Move temporaries into the memory of those that are done with, so that they stay in cache."""
    last_use = {_home(t): index for index, call in enumerate(calls) for t in _tensors(call)}
    free: dict[int, list[torch.UntypedStorage]] = defaultdict(list)
    places: dict[int, torch.UntypedStorage] = {}

    def moved(tensor: Tensor) -> Tensor:
        if (place := places.get(_home(tensor))) is None:
            return tensor
        return tensor.new_empty(0).set_(
            place, tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    shared = []
    for index, call in enumerate(calls):
        for tensor in call.made:
            if _home(tensor) not in kept:
                own = tensor.untyped_storage()
                places[_home(tensor)] = (free[own.nbytes()] or [own]).pop()
        shared.append(tree_map_only(Tensor, moved, call))
        for home in dict.fromkeys(map(_home, _tensors(call))):
            if last_use[home] == index and home in places:
                free[places[home].nbytes()].append(places[home])
    return shared


def _bind(op: Any, args: Any, kwargs: Any, made: tuple[Tensor, ...]) -> Callable[[], Any]:
    """The call, through torch's quickest door, writing to the tensors that it `made`."""
    if isinstance(op, np.ufunc):
        return partial(op, array := args[0].numpy(), array)
    name = op.overloadpacket.__name__
    if name.rstrip("_") in _ARITHMETIC and not isinstance(args[1], Tensor):
        args = args[0], torch.tensor(args[1], dtype=torch.result_type(*args))
    if name in ("_to_copy", "clone"):
        return partial(made[0].copy_, args[0])
    if made:
        if (twin := _writing_twin(op)) is None:
            (result,), compute = made, partial(op._op, *args, **kwargs)
            return lambda: result.copy_(compute())
        op, kwargs = twin, kwargs | dict(zip(_outs(twin), made, strict=True))
    if "out" in kwargs and hasattr(torch, name):
        return partial(getattr(torch, name), *args, **kwargs)
    if name.endswith("_") and hasattr(Tensor, name):
        return partial(getattr(Tensor, name), *args, **kwargs)
    return partial(op._op, *args, **kwargs)


def _outs(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_out]


@cache
def _writing_twin(op: OpOverload) -> OpOverload | None:
    """The overload that takes the same arguments, and tensors to write to besides."""

    def inputs(overload: OpOverload) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in overload._schema.arguments if not a.is_out]

    siblings = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    twins = (s for s in siblings if _outs(s) and torch.Tag.generated not in s.tags)
    return next((twin for twin in twins if inputs(twin) == inputs(op)), None)
