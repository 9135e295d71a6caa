"""Writing a file so that it is either whole or as it was."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem


class WriteError(OSError):
    """One of our own files could not be written, as on a full disk."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        raise WriteError(f"cannot write {path}: {error.strerror or error}") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which becomes `path` only once it is whole and on the disk."""
    draft = path.with_name(f".{path.name}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.touch()
            mode = draft.stat().st_mode  # some writers swap in a file that only its owner may read
            yield draft
            draft.chmod(mode)
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def upload(filesystem: FileSystem, path: str, content: bytes) -> None:
    """Write one object. Folders are made only where the store needs them: S3 does not, and
    making one there writes a marker for each of its ancestors."""
    try:
        stream = filesystem.open_output_stream(path, compression=None)
    except OSError:
        parents = [str(parent) for parent in PurePosixPath(path).parents[:-1]]
        missing = takewhile(lambda p: filesystem.get_file_info(p).type.name == "NotFound", parents)
        for folder in reversed(list(missing)):
            filesystem.create_dir(folder, recursive=False)
        stream = filesystem.open_output_stream(path, compression=None)
    with stream:
        stream.write(content)
