"""A sweep's folder, local or behind a URI, through pyarrow.fs."""

import json
import posixpath
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from pyarrow import fs

from rllib_ugtc.errors import InputError
from rllib_ugtc.runs.files import WriteError, replacing, upload
from rllib_ugtc.runs.lock import FolderLock

LOCK = ".sweep.lock"
MARK = ".sweep.mark"
LEASE_SECONDS = 30.0
POLL_SECONDS = 0.1


class Storage:
    """Files by their path below `location`. A file is always either whole or as it was."""

    def __init__(self, location: str, token: str | None = None) -> None:
        """With the `token` of a `mark`, it writes only while that mark stands."""
        self.is_uri = "://" in location
        if self.is_uri:
            self.location = location.rstrip("/")
            try:
                self._files, self._root = fs.FileSystem.from_uri(location)
            except (ValueError, OSError) as error:
                raise InputError(f"cannot use {location}: {error}") from None
        else:
            self.location = self._root = str(Path(location).expanduser().resolve())
            self._files = fs.LocalFileSystem()
        self._on_disk = isinstance(self._files, fs.LocalFileSystem)
        self._token = token
        self.check_held: Callable[[], None] = self._check_mark  # raises once a hold is lost

    def read(self, name: str) -> bytes | None:
        try:
            with self._files.open_input_stream(self._at(name), compression=None) as file:
                return file.read()
        except FileNotFoundError, NotADirectoryError:
            return None

    def write(self, name: str, content: bytes) -> None:
        self.check_held()
        if self._on_disk:
            with replacing(Path(self._at(name))) as draft:
                draft.write_bytes(content)
        else:
            upload(self._files, self._at(name), content)

    def remove(self, name: str) -> None:
        self.check_held()
        with suppress(FileNotFoundError):
            self._files.delete_file(self._at(name))

    def names(self, folder: str) -> list[str]:
        """The files below `folder`, relative to it, without the hidden ones."""
        base = self._at(folder).strip("/")
        found = self._files.get_file_info(
            fs.FileSelector(self._at(folder), allow_not_found=True, recursive=True)
        )
        return sorted(
            info.path.lstrip("/")[len(base) + 1 :]
            for info in found
            if info.is_file and not info.base_name.startswith(".")
        )

    def copy(self, source: str, target: str) -> None:
        """Make the folder `target` hold what the folder `source` holds, and nothing else."""
        for name in self.names(target):
            self.remove(f"{target}/{name}")
        for name in self.names(source):
            self.write(f"{target}/{name}", self.read(f"{source}/{name}") or b"")

    def mark(self) -> str:
        """Leave a new token, by which another node can tell that it sees the same storage."""
        token = secrets.token_hex(8)
        self.write(MARK, token.encode())
        return token

    def hold(self) -> AbstractContextManager[None]:
        """Keep any other sweep out during the block."""
        return self._lock() if self._on_disk else self._lease()

    @contextmanager
    def _lock(self) -> Iterator[None]:
        def check() -> None:
            if (now := lock.folder()) != Path(self._root):
                raise WriteError(f"{self.location} was moved; go on with --out {now}")

        lock = FolderLock(Path(self._at(LOCK)), self._taken("let it finish"))
        with closing(lock), self._checking(check):
            yield

    @contextmanager
    def _lease(self) -> Iterator[None]:
        """An object store has no locks, so the holder keeps writing the time into a file."""
        owner, released = secrets.token_hex(8), threading.Event()

        def check() -> None:
            if self._lease_in(LOCK).get("owner") != owner:
                raise WriteError(f"{self.location} was deleted, or another sweep has taken it")

        def keep() -> None:
            while not released.wait(LEASE_SECONDS / 4):
                with suppress(OSError):
                    self._sign(LOCK, owner)

        try:
            won = self._contend(owner)
        except OSError as error:
            raise InputError(f"cannot write to {self.location}: {error}") from None
        if not won:
            raise self._taken(f"let it finish, or if it was killed, wait {LEASE_SECONDS:g} s")
        keeper = threading.Thread(target=keep, daemon=True)
        with self._checking(check):
            keeper.start()
            try:
                yield
            finally:
                released.set()
                keeper.join()
                with suppress(WriteError):
                    self.remove(LOCK)

    def _contend(self, owner: str) -> bool:
        """Write a claim, then look for others: of any two sweeps, at least one sees the other.

        It gives way to a holder and to a claim that sorts first. A later claim may not have seen
        this one, so it waits for that to give way or to win.
        """
        if self._is_live(LOCK):
            return False
        self._sign(claim := f"{LOCK}.{owner}", owner)
        try:
            while True:
                names = [
                    file.base_name
                    for file in self._files.get_file_info(fs.FileSelector(self._root))
                ]
                claims = [name for name in names if name.startswith(f"{LOCK}.") and name != claim]
                rivals = list(filter(self._is_live, claims))
                # Read last, as a winner writes it before it withdraws its claim.
                if self._is_live(LOCK) or any(rival < claim for rival in rivals):
                    return False
                if not rivals:
                    self._sign(LOCK, owner)
                    return True
                time.sleep(POLL_SECONDS)
                self._sign(claim, owner)
        finally:
            self.remove(claim)

    def _sign(self, name: str, owner: str) -> None:
        self.write(name, json.dumps({"owner": owner, "time": time.time()}).encode())

    def _lease_in(self, name: str) -> dict[str, Any]:
        try:
            return json.loads(self.read(name) or "{}")
        except ValueError:
            return {}

    def _is_live(self, name: str) -> bool:
        return time.time() - self._lease_in(name).get("time", 0) < LEASE_SECONDS

    @contextmanager
    def _checking(self, check: Callable[[], None]) -> Iterator[None]:
        before, self.check_held = self.check_held, check
        try:
            yield
        finally:
            self.check_held = before

    def _check_mark(self) -> None:
        if self._token and self.read(MARK) != self._token.encode():
            raise WriteError(f"{self.location} was moved or deleted, or another sweep has taken it")

    def _taken(self, mend: str) -> InputError:
        return InputError(f"another sweep is writing to {self.location}; {mend}")

    def _at(self, name: str) -> str:
        return posixpath.join(self._root, name)


def check_shared(location: str, token: str, node: str) -> None:
    """Run on a node, this refuses storage in which it cannot find the driver's `Storage.mark`."""
    try:
        seen, reason = Storage(location).read(MARK), ""
    except OSError as error:
        seen, reason = None, f" ({error})"
    if seen != token.encode():
        raise InputError(
            f"node {node} does not see what the sweep writes to {location}{reason}; give --out a "
            "folder that every node mounts, or a URI that every node can reach"
        )


class Mirror:
    """A local copy of a folder of the storage, as a run needs a real folder to write to."""

    def __init__(self, storage: Storage, folder: str, path: Path) -> None:
        self.storage, self.folder, self.path = storage, folder, path
        for name in storage.names(folder):
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(storage.read(f"{folder}/{name}") or b"")
        self._sent = self._versions()

    def push(self, seal: str) -> None:
        """Send what has changed. The file `seal` vouches for the others, so it arrives last."""
        now = self._versions()
        if seal in self._sent and now.get(seal) != self._sent[seal]:
            self.storage.remove(f"{self.folder}/{seal}")
        # Logs before checkpoints: a resumed run drops rows that are ahead, but cannot fill a gap.
        for name in sorted(now, key=lambda name: (name == seal, "/" in name, name)):
            if now[name] != self._sent.get(name):
                self.storage.write(f"{self.folder}/{name}", (self.path / name).read_bytes())
        for name in self._sent.keys() - now.keys():
            self.storage.remove(f"{self.folder}/{name}")
        self._sent = now

    def _versions(self) -> dict[str, tuple[int, int]]:
        files = (file for file in self.path.rglob("[!.]*") if file.is_file())
        stats = {file.relative_to(self.path).as_posix(): file.stat() for file in files}
        return {name: (stat.st_mtime_ns, stat.st_size) for name, stat in stats.items()}
