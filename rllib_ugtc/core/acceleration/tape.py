"""The CPU's counterpart of a CUDA graph: a step's kernels, noted once and then called in a row.

On small networks most of a step's time goes to Python, to views, to allocation and to wrapping
numbers in tensors. A tape does all that once. It calls the same kernels on the same layouts, so
its results are the step's own, bit for bit.

All use of torch's dispatcher, whose names are private, is in this module. `Graphed` goes on
eagerly if any of it fails.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from rllib_ugtc.core.acceleration.ufuncs import listening, viewable

_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
SMALL = 2048  # numbers
_UNSET = {"empty", "empty_like", "new_empty"}  # these only allocate


class _Call(NamedTuple):
    op: Any  # an OpOverload, or a function of NumPy arrays
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    made: Any  # what it returned; once it is on a tape, the tensors that it allocated


class _Recorder(TorchDispatchMode):
    """It only takes notes, so that no fault in reading them can break off a step half done."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would spend a second on importing it

    def call_numpy(self, function: Callable[..., object], tensors: tuple[Tensor, ...]) -> None:
        self.calls.append(_Call(function, tensors, {}, ()))
        with _disable_current_modes():  # a replay calls it whole, with any torch inside it
            function(*[tensor.numpy() for tensor in tensors])

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Under inference mode, ops such as `to` arrive whole, and may or may not be views.
        with self:
            result = op.decompose(*args, **kwargs) if _is_composite(op) else NotImplemented
        if result is NotImplemented:
            result = op(*args, **kwargs)
            self.calls.append(_Call(op, args, kwargs, result))
        return result


class Tape[Result]:
    """Runs `step(*slots)` once. After `bind`, `replay` does the same to whatever the slots hold."""

    def __init__(self, step: Callable[..., Result], slots: list[Tensor]) -> None:
        recorder = _Recorder()
        self._calls = recorder.calls
        with recorder, listening(recorder.call_numpy):
            self.result = step(*slots)

    def bind(self) -> None:
        """Turn the notes into kernels. Raises if the step cannot be replayed."""
        calls, self._calls = list(_effects(self._calls)), []
        made = {_home(tensor) for call in calls for tensor in call.made}
        changed = (t for call in calls if not call.made for t in _written(call))
        self._state = {_home(t): _bytes(t) for t in changed if _home(t) not in made}
        calls = _share_memory(calls, kept=set(map(_home, _tensors(self.result))))
        self._kernels = [_bind(*call) for call in calls if call.op]

    def replay(self) -> None:
        for kernel in self._kernels:
            kernel()

    def rehearse(self) -> list[Tensor]:
        """Replay, give a copy of the `outcome`, and put back all that the replay changed."""
        before = [part.clone() for part in self._state.values()]
        try:
            self.replay()
            return [part.clone() for part in self.outcome(self.result)]
        finally:
            for part, saved in zip(self._state.values(), before, strict=True):
                part.copy_(saved)

    def outcome(self, result: Result) -> list[Tensor]:
        """The bytes of a result, and of the state that the step writes to."""
        dense = (t.clone(memory_format=torch.contiguous_format) for t in _tensors(result))
        return [*map(_bytes, dense), *self._state.values()]


def _effects(calls: list[_Call]) -> Iterator[_Call]:
    """The calls that write to a tensor or allocate one. Views need no replay."""
    for call in calls:
        if not isinstance(call.op, OpOverload) or call.op._schema.is_mutable:
            yield call._replace(made=())
        elif not (made := tuple(_tensors(call.made))):
            raise RuntimeError(f"a step on tape must not read a tensor's value, as {call.op} does")
        elif call.op.overloadpacket.__name__ in _UNSET:
            yield _Call(None, (), {}, made)
        elif _home(made[0]) not in map(_home, _tensors(call.args)):
            yield call._replace(made=made)


def _written(call: _Call) -> Iterator[Tensor]:
    if not isinstance(call.op, OpOverload):
        return _tensors(call.args[-1])
    arguments = call.op._schema.arguments
    given = dict(zip((a.name for a in arguments), call.args, strict=False)) | call.kwargs
    return _tensors([given.get(a.name) for a in arguments if a.is_write])


def _bytes(tensor: Tensor) -> Tensor:
    """The whole of the memory that a tensor lies in."""
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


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
    if not isinstance(op, OpOverload):
        return partial(op, *[tensor.numpy() for tensor in args])
    name = op.overloadpacket.__name__
    if name.rstrip("_") in _ARITHMETIC and not isinstance(args[1], Tensor):
        args = args[0], torch.tensor(args[1], dtype=torch.result_type(*args))
    if kernel := _in_numpy(name, args, kwargs, made):
        return kernel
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


def _in_numpy(name: str, args: Any, kwargs: Any, made: Any) -> Callable[[], Any] | None:
    """Copies and the four operations round alike in NumPy, whose calls cost a third as much."""
    ufunc = None if kwargs or len(args) != 2 else _ARITHMETIC.get(name.rstrip("_"))
    if not ufunc and name not in ("copy_", "clone", "_to_copy"):
        return None
    out = made[0] if made else args[0]
    sources = args if ufunc else [args[1] if name == "copy_" else args[0]]
    floats = (torch.float32, torch.float64)
    if out.numel() > SMALL or not all(viewable(t) and t.dtype in floats for t in (out, *sources)):
        return None
    if not ufunc:
        return partial(np.copyto, out.numpy(), sources[0].numpy())
    alike = all(t.dtype == out.dtype for t in sources)
    return partial(ufunc, *(t.numpy() for t in (*sources, out))) if alike else None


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
