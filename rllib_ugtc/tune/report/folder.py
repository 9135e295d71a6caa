"""The folder under report, on a disk or behind a URI."""

import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path, PurePosixPath

from rllib_ugtc.errors import InputError
from rllib_ugtc.tune.storage import Storage

WRITTEN = ".report.json"  # the checksums of the report's own files, by name
# How reports began before they kept that record.
_UNRECORDED = re.compile(
    rb"# .*\n\n\d+ of \d+ trials? finished|(env,)?method,variant,|env,return_at_0,"
    rb'|(?s:\s*<!doctype html>.*<p class="headline">\d+ of \d+ trials? finished)'
)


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
        self._written: dict[str, list[int]] = {}
        with suppress(OSError, ValueError, TypeError):
            self._written = dict(json.loads(self._storage.read(WRITTEN) or "{}"))

    def locate(self, name: str) -> str:
        if not self._storage.is_uri:
            return str(Path(self.location).expanduser() / name)
        base, mark, options = self.location.partition("?")
        return f"{base.removesuffix('/')}/{name}{mark}{options}"

    def read(self, path: PurePosixPath) -> bytes:
        return self._storage.read(str(path)) or b""

    def free_name(self, wanted: str) -> str:
        """`wanted` or, if the user wrote or edited that file, one like `report.2.md`."""
        stem, suffix = wanted.split(".")
        names = (wanted if n == 1 else f"{stem}.{n}.{suffix}" for n in count(1))
        return next(name for name in names if self._is_free(name))

    def replace(self, texts: dict[str, str]) -> None:
        """Write under free names. With no text, only remove what an earlier report left there."""
        contents = {name: text.encode(errors="replace") for name, text in texts.items()}
        for name, content in contents.items():
            # The present file's checksum stays, in case writing is cut short.
            present = self.read(PurePosixPath(name))
            self._written[name] = [zlib.crc32(data) for data in (present, content) if data]
        for name, content in ({WRITTEN: json.dumps(self._written).encode()} | contents).items():
            try:
                if content:
                    self._storage.write(name, content)
                elif PurePosixPath(name) in self.files:
                    self._storage.remove(name)
            except OSError as error:
                raise InputError(f"cannot write {self.locate(name)}: {error}") from None

    def _is_free(self, name: str) -> bool:
        try:
            content = self._storage.read(name)
        except OSError:  # a folder, or unreadable
            return False
        if content is None:
            return True
        if name in self._written:
            return zlib.crc32(content) in self._written[name]
        return bool(_UNRECORDED.match(content))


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
