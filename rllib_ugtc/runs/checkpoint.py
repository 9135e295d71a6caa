"""A checkpoint is one safetensors file: arrays in named groups, and JSON in its header."""

import json
import logging
import math
import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from rllib_ugtc.errors import InputError
from rllib_ugtc.runs.files import replacing
from rllib_ugtc.runs.redaction import WITH_ARGUMENTS, redacted, refilled, secrets_in
from rllib_ugtc.runs.stored_array import StoredArray
from rllib_ugtc.runs.versions import FORMAT_VERSION, completed
from rllib_ugtc.settings.reading import parse_yaml, read_mapping, to_yaml
from rllib_ugtc.settings.schema import Settings

ALONE = "checkpoint.safetensors"  # its name in a folder that holds nothing else
FOLDER = "checkpoints"  # in a run folder
BEST = "best.safetensors"
CONFIG = "config.yaml"

Arrays = dict[str, np.ndarray]


@dataclass
class Checkpoint:
    settings: Settings
    observation_space: dict[str, Any]
    action_space: dict[str, Any]
    progress: dict[str, Any]  # counters and the like, as plain JSON
    arrays: dict[str, Arrays]  # by group; "model" is all that acting needs
    # The user's code is never saved, only named: the connectors between the env and the policy,
    # and then the learner connectors and the callbacks' hooks.
    connectors: list[str] = field(default_factory=list)
    extensions: list[str] = field(default_factory=list)


class DamagedError(InputError):
    """A file is not a whole checkpoint."""


def name_at(env_steps: int) -> str:
    return f"step_{env_steps:012d}.safetensors"


def series(run: Path) -> list[Path]:
    """A run folder's checkpoints, the newest first, without the best one."""
    return sorted((run / FOLDER).glob("step_*.safetensors"), reverse=True)


def run_folder_of(path: str | os.PathLike[str]) -> Path | None:
    """The run folder that `path` is, or among whose checkpoints it is."""
    path = Path(path).expanduser().absolute()
    folder = path.parent if path.is_file() else path
    folder = folder.parent if folder.name == FOLDER and not (folder / CONFIG).exists() else folder
    return folder if (folder / CONFIG).is_file() and (folder / FOLDER).is_dir() else None


def save(saved: Checkpoint, file: Path) -> None:
    fields = {
        "settings": to_yaml(redacted(saved.settings.as_dict())),
        "observation_space": saved.observation_space,
        "action_space": saved.action_space,
        "progress": saved.progress,
        "connectors": saved.connectors,
        "extensions": saved.extensions,
        "checksums": {group: _checksum(arrays) for group, arrays in saved.arrays.items()},
    }
    content = json.dumps(_finite(fields), allow_nan=False)
    header = {"format_version": str(FORMAT_VERSION), "content": content, "crc": _crc(content)}
    flat = {
        f"{group}/{name}": np.asarray(array, order="C")
        for group, arrays in saved.arrays.items()
        for name, array in arrays.items()
    }
    with replacing(file) as draft:
        try:
            save_file(flat, draft, header)
        except SafetensorError as error:
            raise OSError(str(error)) from None


def load(
    path: str | os.PathLike[str],
    *,
    best: bool = False,
    groups: Sequence[str] | None = None,
    stream_replay: bool = False,
) -> Checkpoint:
    """Read a checkpoint, a folder that holds one, or the newest whole one of a run folder.

    With `stream_replay`, the replay's rows are a `StoredArray`.
    """
    path = Path(path).expanduser()
    if path.name == FOLDER and series(path.parent):
        path = path.parent
    if best:
        files = [path / FOLDER / BEST]
    else:
        files = [path] if path.is_file() else [*series(path), path / ALONE]
    files = [file for file in files if file.is_file()]
    if not files:
        what = "best checkpoint" if best else "checkpoint"
        raise InputError(f"{path} holds no {what}" if path.exists() else f"{path} does not exist")
    for file in files[:-1]:
        try:
            return _read(file, groups, stream_replay)
        except DamagedError as error:
            logging.getLogger(__name__).warning("%s; using the checkpoint before it", error)
    return _read(files[-1], groups, stream_replay)


def _read(path: Path, groups: Sequence[str] | None, stream_replay: bool) -> Checkpoint:
    try:
        with safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            if (version := int(header["format_version"])) <= FORMAT_VERSION:
                if _crc(header["content"]) != header["crc"]:
                    raise ValueError("wrong checksum")
                content = json.loads(header["content"], object_hook=_non_finite)
                checksums = content.pop("checksums")
                arrays: dict[str, Any] = {g: {} for g in checksums if not groups or g in groups}
                for key in file.keys():  # noqa: SIM118
                    group, _, name = key.partition("/")
                    if group in arrays and stream_replay and key == "replay/rows":
                        arrays[group][name] = StoredArray(path, key)
                    elif group in arrays:
                        arrays[group][name] = file.get_tensor(key)
                if any(_checksum(arrays[group]) != checksums[group] for group in arrays):
                    raise ValueError("wrong checksum")
    except (SafetensorError, KeyError, ValueError) as error:
        raise DamagedError(f"{path} is damaged, or is no checkpoint ({error})") from None
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade rllib-ugtc"
        )
    given = _with_secrets(completed(parse_yaml(content.pop("settings"), str(path))), path)
    try:
        settings = Settings(**given)
    except ValidationError as error:
        raise InputError(f"{path} holds settings that this release refuses: {error}") from None
    return Checkpoint(settings, arrays=arrays, **content)


def _with_secrets(settings: dict[str, Any], file: Path) -> dict[str, Any]:
    """A checkpoint holds none. While it lies in its run folder, that folder's config has them."""
    if any(secrets_in(settings)) and (run := run_folder_of(file)):
        with suppress(InputError):
            own = read_mapping(run / CONFIG)
            if own.get("env") == settings.get("env"):
                names = settings.keys() & own.keys() & set(WITH_ARGUMENTS)
                return settings | {name: refilled(settings[name], own[name]) for name in names}
    return settings


def _finite(value: Any) -> Any:
    """JSON has no infinity or NaN, so they are written as in `{"$float": "-inf"}`."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return (
        {"$float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value
    )


def _non_finite(entry: dict[str, Any]) -> Any:
    return float(entry["$float"]) if entry.keys() == {"$float"} else entry


def _crc(text: str) -> str:
    return str(zlib.crc32(text.encode()))


def _checksum(arrays: Arrays) -> int:
    checksum = 0
    for name in sorted(arrays):
        array: np.ndarray | StoredArray = arrays[name]
        for piece in array.pieces() if isinstance(array, StoredArray) else [array]:
            checksum = zlib.crc32(np.ascontiguousarray(piece).data, checksum)
    return checksum
