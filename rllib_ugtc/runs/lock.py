"""One writer to a folder."""

import fcntl
import os
import sys
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from rllib_ugtc.errors import InputError
from rllib_ugtc.runs.files import WriteError


class FolderLock:
    """Holds `file`, or raises `taken`. The system frees it however this process ends, and no
    forked child keeps it."""

    def __init__(self, file: Path, taken: InputError) -> None:
        self._file = file
        self._lock = FileLock(file, blocking=False, thread_local=False)
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            self._descriptor = os.open(file, os.O_RDONLY)  # tells the file from its successors
        except Timeout:
            raise taken from None
        except OSError as error:
            raise InputError(f"cannot write to {file.parent}: {error.strerror}") from None
        self._identity = os.fstat(self._descriptor)

    def folder(self) -> Path:
        """Where the locked folder is now. A new one under its old name is someone else's."""
        if not self._is_at(self._file):
            moved = _path_of(self._descriptor) if self._lock.is_locked else None
            if moved is None or not self._is_at(moved):
                raise WriteError(
                    f"cannot write {self._file.parent}: that folder or its {self._file.name} was "
                    "deleted while in use, and whatever is there now is left alone"
                )
            self._file = moved
        return self._file.parent

    def close(self) -> None:
        if self._lock.is_locked:
            self._lock.release()
            os.close(self._descriptor)

    def _is_at(self, file: Path) -> bool:
        try:
            return os.path.samestat(file.stat(), self._identity)
        except OSError:
            return False


def _path_of(descriptor: int) -> Path | None:
    with suppress(OSError):
        if sys.platform == "darwin":
            name = fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024))
            return Path(os.fsdecode(name.rstrip(b"\0")))
        return Path(f"/proc/self/fd/{descriptor}").readlink()
    return None
