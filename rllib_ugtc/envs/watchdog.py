"""Names an env that hangs in this process, and breaks into it."""

import faulthandler
import logging
import os
import signal
import sys
import threading
import traceback
from typing import Protocol

from rllib_ugtc.errors import EnvError

LOOKS = 10  # in one timeout
SHOWN_FRAMES = 3
_STDERR = 2
_NUDGE = signal.SIGURG  # ignored by default, and hardly used

_verdicts: list[str] = []
# A child would wait for ever on the timer's thread, which it does not inherit.
os.register_at_fork(before=faulthandler.cancel_dump_traceback_later)


class Stepping(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def clock(self) -> int: ...


class Watchdog:
    """A thread looks at the step counter now and then, so a step pays nothing.

    It counts looks and not seconds: a process that was suspended has not hung.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout = min(timeout, 1e6)
        self._watched: tuple[Stepping, int] | None = None
        self._closed = threading.Event()
        on_main = threading.current_thread() is threading.main_thread()
        if on_main and signal.getsignal(_NUDGE) == signal.SIG_DFL:
            signal.signal(_NUDGE, _break_in)
        self._thread = threading.Thread(target=self._look, name="ugtc-watchdog", daemon=True)
        self._thread.start()

    def watching(self, stepper: Stepping) -> Watchdog:
        """For a block in which `stepper` should never stand still for the timeout."""
        self._watched = stepper, threading.get_ident()
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._watched = None
        _verdicts.clear()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _look(self) -> None:
        last, stalled = None, 0
        while True:
            # Native code that hangs with the interpreter's lock stops this thread too. Then the
            # timer is not put off again, and prints where every thread stands.
            faulthandler.dump_traceback_later(max(self.timeout, 1), file=_STDERR)
            if self._closed.wait(self.timeout / LOOKS):
                return faulthandler.cancel_dump_traceback_later()
            watched = self._watched
            now = watched and (watched, watched[0].clock)
            last, stalled = now, stalled + 1 if now and now == last else 0
            if watched and stalled == LOOKS - 1:
                self._accuse(*watched)

    def _accuse(self, stepper: Stepping, thread: int) -> None:
        verdict = (
            f"{stepper.name} hung after its step {stepper.clock}: it gave no other within "
            f"sample_timeout_s={self.timeout:g}"
        )
        place = "".join(traceback.format_stack(sys._current_frames()[thread], SHOWN_FRAMES))
        logging.getLogger(__name__).error("%s hangs in\n%s", stepper.name, place.rstrip())
        if thread == threading.main_thread().ident and signal.getsignal(_NUDGE) is _break_in:
            _verdicts.append(verdict)
            signal.pthread_kill(thread, _NUDGE)


def _break_in(*_: object) -> None:
    if _verdicts:
        raise EnvError(_verdicts.pop())
