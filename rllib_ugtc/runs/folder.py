"""A run folder, held by the one process that writes to it."""

import json
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rllib_ugtc.errors import InputError
from rllib_ugtc.runs import checkpoint
from rllib_ugtc.runs.checkpoint import CONFIG, Checkpoint
from rllib_ugtc.runs.curve import draw_curve
from rllib_ugtc.runs.files import write_text
from rllib_ugtc.runs.lock import FolderLock
from rllib_ugtc.runs.logs import EVENTS, Logs
from rllib_ugtc.runs.progress import Progress
from rllib_ugtc.runs.redaction import redacted
from rllib_ugtc.runs.versions import FORMAT_VERSION, completed
from rllib_ugtc.settings.reading import read_mapping, to_yaml
from rllib_ugtc.settings.schema import Settings

SUMMARY = "summary.json"
CALIBRATION = "calibration.json"
CALIBRATION_PICTURE = "calibration.png"
MAPS = "maps.png"

_LOCK = ".lock"
_BEFORE_CONFIG = {_LOCK, f".{CONFIG}.partial"}  # all that a run killed in its first moment leaves
_LIBRARIES = ("rllib-ugtc", "ray", "torch", "gymnasium", "numpy", "pybullet")


def is_run(path: Path) -> bool:
    """A folder of the user's own may have a config.yaml too."""
    return any((path / name).exists() for name in (_LOCK, EVENTS)) or bool(checkpoint.series(path))


def _task(settings: Settings) -> list[object]:
    """Scores compare only where this is the same."""
    values = redacted(settings.as_dict())
    return [values[name] for name in ("env", "env_config", "wrappers", "evaluation_explore")]


def read_config(file: Path) -> dict[str, Any]:
    """A file of settings. A run's own gives those that the run has, whatever its format."""
    given = read_mapping(file)
    return completed(given) if file.name == CONFIG and is_run(file.parent) else given


def check_unused(path: Path) -> None:
    if path.exists() and (not path.is_dir() or {f.name for f in path.iterdir()} - _BEFORE_CONFIG):
        mend = f"continue it with `ugtc resume {path}`, or " if is_run(path) else ""
        raise InputError(f"{path} already exists and is not empty; {mend}choose another folder")


class RunFolder:
    logs: Logs

    def __init__(self, path: Path, settings: Settings, *, resume: bool) -> None:
        self.settings = settings
        if not (resume and is_run(path)):
            check_unused(path)
        elif (path / SUMMARY).exists() and not checkpoint.series(path):
            raise InputError(
                f"{path} is finished but has no checkpoint to go on from; put its checkpoints "
                f"back, or train into another folder with --config {path / CONFIG}"
            )
        taken = InputError(f"another process is writing to {path}; let it finish")
        self._lock = FolderLock(path / _LOCK, taken)

    @property
    def path(self) -> Path:
        """It follows a rename, and is a WriteError once the folder has been deleted."""
        return self._lock.folder()

    def begin(self, env_steps: int, logged: int) -> None:
        """Start recording at `env_steps`. Forgets later checkpoints, and rows after `logged`."""
        if not env_steps:  # an attempt that left no checkpoint is discarded whole
            (self.path / checkpoint.FOLDER / checkpoint.BEST).unlink(missing_ok=True)
        write_text(self.path / CONFIG, to_yaml(self.settings.as_dict()))
        for outdated in (SUMMARY, CALIBRATION, CALIBRATION_PICTURE, MAPS):
            (self.path / outdated).unlink(missing_ok=True)
        for draft in (self.path / checkpoint.FOLDER).glob(".*"):  # of a save that was killed
            if draft.name.startswith(".tmp") or draft.suffix == ".partial":
                draft.unlink()
        for file in checkpoint.series(self.path):
            if file.name > checkpoint.name_at(env_steps):
                file.unlink()
        if hasattr(self, "logs"):
            self.logs.close()
        self.logs = Logs(self.path, logged)

    def log(self, row: dict[str, float], gate_histogram: list[int] | None) -> None:
        self.logs.run = self.path
        self.logs.write(row, gate_histogram)

    def save(self, saved: Checkpoint, *, prune: bool = True) -> None:
        name = checkpoint.name_at(saved.progress["env_steps"])
        checkpoint.save(saved, self.path / checkpoint.FOLDER / name)
        if prune:
            for old in checkpoint.series(self.path)[self.settings.checkpoints_kept :]:
                old.unlink()

    def save_best(self, saved: Checkpoint) -> None:
        checkpoint.save(saved, self.path / checkpoint.FOLDER / checkpoint.BEST)

    def best(self) -> Progress:
        """Of the best checkpoint on this env, which may be newer than any other."""
        try:
            best = checkpoint.load(self.path, best=True, groups=["model"])
        except InputError:
            return Progress()
        then, now = (_task(s) for s in (best.settings, self.settings))
        return Progress(**best.progress) if then == now else Progress()

    def conclude(self, figures: dict[str, Any]) -> dict[str, Any]:
        """Draw the curve, then write the summary, whose presence says that the run is over."""
        settings = self.settings
        draw_curve(self.path, f"{settings.method} on {settings.env}, seed {settings.seed}")
        summary = {
            "format_version": FORMAT_VERSION,
            **{name: getattr(settings, name) for name in ("method", "env", "seed", "steps")},
            **figures,
            "versions": {"python": platform.python_version()} | {n: version(n) for n in _LIBRARIES},
        }
        write_text(self.path / SUMMARY, json.dumps(summary, indent=2) + "\n")
        return summary

    def close(self) -> None:
        if hasattr(self, "logs"):
            self.logs.close()
        self._lock.close()
