"""The folder under report, on a disk or behind a URI."""

import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pyarrow import ArrowException, fs

from rllib_ugtc.errors import InputError
from rllib_ugtc.runs.files import write_text


@dataclass(frozen=True)
class Folder:
    location: str  # as the user gave it
    system: fs.FileSystem
    root: PurePosixPath

    @staticmethod
    def at(location: str | os.PathLike[str]) -> "Folder":
        location = os.fspath(location)
        try:
            if "://" in location:
                system, root = fs.FileSystem.from_uri(location)
            else:
                system, root = fs.LocalFileSystem(), str(Path(location).expanduser().resolve())
            kind = system.get_file_info(root).type
        except (ArrowException, OSError, RuntimeError) as error:
            raise InputError(f"cannot open {location}: {error}") from None
        if kind != fs.FileType.Directory:
            fault = "does not exist" if kind == fs.FileType.NotFound else "is not a folder"
            raise InputError(f"{location} {fault}; give a folder that holds runs")
        return Folder(location, system, PurePosixPath(root))

    @property
    def name(self) -> str:
        return self.root.name

    def locate(self, name: str) -> str:
        if "://" not in self.location:
            return str(Path(self.location).expanduser() / name)
        base, mark, options = self.location.partition("?")
        return f"{base.removesuffix('/')}/{name}{mark}{options}"

    def files(self) -> set[PurePosixPath]:
        """Every file at any depth, relative to the folder."""
        selector = fs.FileSelector(str(self.root), recursive=True, allow_not_found=True)
        try:
            found = self.system.get_file_info(selector)
        except (ArrowException, OSError) as error:
            raise InputError(f"cannot list {self.location}: {error}") from None
        start = len(str(self.root))
        return {PurePosixPath(info.path[start:].lstrip("/")) for info in found if info.is_file}

    def read(self, path: PurePosixPath) -> bytes:
        with self.system.open_input_stream(str(self.root / path)) as stream:
            return stream.read()

    def write(self, name: str, text: str) -> None:
        try:
            if isinstance(self.system, fs.LocalFileSystem):
                write_text(Path(self.root / name), text)
            else:  # an object store shows a file only once it is whole
                with self.system.open_output_stream(str(self.root / name)) as stream:
                    stream.write(text.encode())
        except OSError as error:
            raise InputError(f"cannot write {self.locate(name)}: {error}") from None

    def remove(self, name: str) -> None:
        if self.system.get_file_info(path := str(self.root / name)).is_file:
            self.system.delete_file(path)
