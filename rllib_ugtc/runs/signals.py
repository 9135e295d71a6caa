"""Signals that ask a run to save and stop."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

# A closing terminal, `timeout` and job schedulers send these to every process of a run.
TERMINATING = (signal.SIGTERM, signal.SIGHUP)
ECHO_SECONDS = 1.0  # they also send them twice: to the process, and to its group


@contextmanager
def interruption(
    *, has_begun: Callable[[], bool], can_break: Callable[[], bool] = lambda: True
) -> Iterator[threading.Event]:
    """The first Ctrl-C, SIGTERM or SIGHUP sets the event. A second raises KeyboardInterrupt if
    `can_break` says that this loses nothing, and a third raises it in any case. So does the first
    before work `has_begun`, as there is nothing to save."""
    interrupted, times = threading.Event(), list[float]()

    def handle(number: int) -> None:
        if times and number in TERMINATING and time.monotonic() - times[-1] < ECHO_SECONDS:
            return
        times.append(time.monotonic())
        if not has_begun() or len(times) > 2 or (len(times) == 2 and can_break()):
            raise KeyboardInterrupt
        if len(times) == 1:
            interrupted.set()

    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    numbers = [n for n in (signal.SIGINT, *TERMINATING) if not (n == signal.SIGHUP and under_nohup)]
    before = _install(numbers, handle)
    try:
        yield interrupted
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def blocked(numbers: Iterable[int]) -> Iterator[None]:
    """Processes that start within the block inherit it, and never receive these signals."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def unblock_for_children() -> None:
    """In a worker that started `blocked`: stay deaf, but let an env terminate what it starts."""
    if threading.current_thread() is threading.main_thread():
        numbers = signal.pthread_sigmask(signal.SIG_BLOCK, ()) & set(TERMINATING)
        _install(numbers, lambda _: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)


def _install(numbers: Iterable[int], handle: Callable[[int], None]) -> dict[int, Any]:
    """For this process alone: a forked child ends as it would have. Gives the former handlers."""
    owner = os.getpid()

    def handler(number: int, _: object) -> None:
        if os.getpid() == owner:
            handle(number)
        elif number in TERMINATING:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    return {number: signal.signal(number, handler) for number in numbers}
