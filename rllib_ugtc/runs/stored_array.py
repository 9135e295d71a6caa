"""An array that stays in its safetensors file, and is read in pieces."""

import json
import math
import os
import struct
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

PIECE_BYTES = 1 << 24
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "U8": "u1"}


class StoredArray:
    """Resuming thus holds a replay once, not twice. safetensors' own slices would map the file,
    and its pages would count toward the process's memory. The file may be deleted meanwhile."""

    def __init__(self, file: Path, key: str) -> None:
        self._descriptor = os.open(file, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        # The file is the header's length (8 bytes), the header in JSON, and the arrays.
        (length,) = struct.unpack("<Q", os.pread(self._descriptor, 8, 0))
        entry = json.loads(os.pread(self._descriptor, length, 8))[key]
        self.shape, self.dtype = tuple(entry["shape"]), np.dtype(_DTYPES[entry["dtype"]])
        self._start = 8 + length + entry["data_offsets"][0]
        self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(len(self))
        array = np.empty((max(stop - start, 0), *self.shape[1:]), self.dtype)
        left, offset = array.reshape(-1).view(np.uint8), self._start + start * self._row_bytes
        while len(left):  # one read gives 2 GiB at most
            if not (count := os.preadv(self._descriptor, [left.data], offset)):
                raise ValueError("the file ends within an array")
            left, offset = left[count:], offset + count
        return array

    def pieces(self) -> Iterator[np.ndarray]:
        rows = max(PIECE_BYTES // self._row_bytes, 1)
        return (self[start : start + rows] for start in range(0, len(self), rows))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets an ordinary array."""
        return np.asarray, (self[:],)
