"""Nested plain data as two arrays and back, with every type and bit kept, and no pickle."""

import json
from typing import Any

import numpy as np

_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set)}
_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
}


def pack(value: Any) -> dict[str, np.ndarray]:
    """`outline` is JSON, and `numbers` holds the bytes of its arrays.

    Raises TypeError for anything but None, bools, numbers, text, NumPy arrays, scalars and
    generators, and lists, tuples, sets and dictionaries of these.
    """
    numbers = bytearray()

    def outline(item: Any) -> Any:
        if isinstance(item, np.ndarray | np.generic) and item.dtype.kind in "biufc":
            kind = "array" if isinstance(item, np.ndarray) else "scalar"
            start = len(numbers)
            numbers.extend(item.tobytes())
            return [kind, item.dtype.str, item.shape, start]
        if item is None or type(item) in (bool, int, float, str):
            return item
        if type(item) in _CONTAINERS.values():
            return [type(item).__name__, *map(outline, item)]
        if isinstance(item, dict):
            return ["dict", *([outline(key), outline(entry)] for key, entry in item.items())]
        if isinstance(item, np.random.Generator):
            return ["generator", outline(item.bit_generator.state)]
        raise TypeError(f"a {type(item).__name__} is not plain data")

    text = json.dumps(outline(value)).encode()
    return {"outline": np.frombuffer(text, np.uint8), "numbers": np.frombuffer(numbers, np.uint8)}


def unpack(packed: dict[str, np.ndarray]) -> Any:
    numbers = packed["numbers"].tobytes()

    def build(item: Any) -> Any:
        match item:
            case ["array" | "scalar" as kind, dtype, shape, start]:
                count = int(np.prod(shape))
                array = np.frombuffer(numbers, dtype, count, start).reshape(shape).copy()
                return array if kind == "array" else array[()]
            case ["dict", *pairs]:
                return {build(key): build(entry) for key, entry in pairs}
            case ["generator", outline]:
                state = build(outline)
                bits = _BIT_GENERATORS[state["bit_generator"]]()
                bits.state = state
                return np.random.Generator(bits)
            case [kind, *items]:
                return _CONTAINERS[kind](map(build, items))
        return item

    return build(json.loads(packed["outline"].tobytes()))
