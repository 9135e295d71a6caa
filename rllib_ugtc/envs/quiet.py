"""Silence for native libraries that write straight to the process's output."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_C_RUNTIME = ctypes.CDLL(None)
_OUTPUT_DESCRIPTORS = (1, 2)


@contextmanager
def quiet() -> Iterator[None]:
    """Discard all that the process writes to stdout and stderr within the block, C code included.

    PyBullet prints when it is imported and when a client connects, which its Gymnasium envs do in
    their first `reset`. Other threads are silenced too, so keep the block short.
    """
    _flush()
    with ExitStack() as restore:
        sink = os.open(os.devnull, os.O_WRONLY)
        restore.callback(os.close, sink)
        for descriptor in _OUTPUT_DESCRIPTORS:
            original = os.dup(descriptor)
            restore.callback(os.close, original)
            restore.callback(os.dup2, original, descriptor)
            os.dup2(sink, descriptor)
        # Text left in a buffer would surface later, once the descriptors are back.
        restore.callback(_flush)
        yield


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        if stream is not None:
            stream.flush()
    _C_RUNTIME.fflush(None)
