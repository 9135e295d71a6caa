"""The folder under report, on a disk or behind a URI."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from rllib_ugtc.errors import InputError
from rllib_ugtc.tune.storage import Storage


class Folder:
    """A storage whose files are listed once, and whose failures name the place as it was given."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = os.fspath(location)
        self._storage = Storage(self.location)
        self.name = PurePosixPath(self._storage.location.partition("?")[0]).name
        try:
            names = (
                self._storage.names("") if self._storage.is_uri else _walk(self._storage.location)
            )
            self.files = set(map(PurePosixPath, names))
        except (OSError, ValueError) as error:
            raise InputError(f"cannot list {self.location} as a folder: {error}") from None

    def locate(self, name: str) -> str:
        if not self._storage.is_uri:
            return str(Path(self.location).expanduser() / name)
        base, mark, options = self.location.partition("?")
        return f"{base.removesuffix('/')}/{name}{mark}{options}"

    def read(self, path: PurePosixPath) -> bytes:
        return self._storage.read(str(path)) or b""

    def replace(self, name: str, text: str) -> None:
        """With no text, only remove what an earlier report left under that name."""
        try:
            if text:
                self._storage.write(name, text.encode(errors="replace"))
            elif PurePosixPath(name) in self.files:
                self._storage.remove(name)
        except OSError as error:
            raise InputError(f"cannot write {self.locate(name)}: {error}") from None


def _walk(root: str) -> Iterator[str]:
    """Follows links but enters no folder twice. pyarrow's listing never ends on a cycle."""
    seen = set()
    for place, folders, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(place)) in seen:
            folders.clear()
            continue
        seen.add(real)
        # Real folders before links, so that a run goes by its own name and not by `latest`.
        folders.sort(key=lambda name: (Path(place, name).is_symlink(), name))
        relative = os.path.relpath(place, root)
        yield from (f"{relative}/{name}" for name in names)
