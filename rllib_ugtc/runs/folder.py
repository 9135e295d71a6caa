"""A run folder, held by the one process that writes to it."""

import json
import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rllib_ugtc.errors import InputError
from rllib_ugtc.runs import checkpoint
from rllib_ugtc.runs.checkpoint import Checkpoint
from rllib_ugtc.runs.curve import draw_curve
from rllib_ugtc.runs.files import hold_lock, write_text
from rllib_ugtc.runs.logs import EVENTS, Logs
from rllib_ugtc.settings.reading import plain, to_yaml
from rllib_ugtc.settings.schema import Settings

CONFIG = "config.yaml"
SUMMARY = "summary.json"
CALIBRATION = "calibration.json"
CALIBRATION_PICTURE = "calibration.png"
MAPS = "maps.png"

_LOCK = ".lock"
_BEFORE_CONFIG = {_LOCK, f".{CONFIG}.partial"}  # all that a run killed in its first moment leaves
_LIBRARIES = ("rllib-ugtc", "ray", "torch", "gymnasium", "numpy", "pybullet")


def _is_run(path: Path) -> bool:
    """A folder of the user's own may have a config.yaml too."""
    return any((path / name).exists() for name in (_LOCK, EVENTS)) or bool(checkpoint.series(path))


def _task(settings: Settings) -> tuple[str, object]:
    return settings.env, plain(settings.env_config)


def check_unused(path: Path) -> None:
    if path.exists() and (not path.is_dir() or {f.name for f in path.iterdir()} - _BEFORE_CONFIG):
        mend = f"continue it with `ugtc resume {path}`, or " if _is_run(path) else ""
        raise InputError(f"{path} already exists and is not empty; {mend}choose another folder")


class RunFolder:
    logs: Logs

    def __init__(self, path: Path, settings: Settings, *, resume: bool) -> None:
        self.path, self.settings = path, settings
        if not (resume and _is_run(path)):
            check_unused(path)
        elif (path / SUMMARY).exists() and not checkpoint.series(path):
            raise InputError(
                f"{path} is finished but has no checkpoint to go on from; put its checkpoints "
                f"back, or train into another folder with --config {path / CONFIG}"
            )
        if (lock := hold_lock(path / _LOCK)) is None:
            raise InputError(f"another process is writing to {path}; let it finish")
        self._lock = lock

    def begin(self, env_steps: int) -> None:
        """Start recording at `env_steps`, forgetting whatever lies beyond."""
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
        self.logs = Logs(self.path, env_steps)

    def save(self, saved: Checkpoint, *, prune: bool = True) -> None:
        name = checkpoint.name_at(saved.progress["env_steps"])
        checkpoint.save(saved, self.path / checkpoint.FOLDER / name)
        if prune:
            for old in checkpoint.series(self.path)[self.settings.checkpoints_kept :]:
                old.unlink()

    def save_best(self, saved: Checkpoint) -> None:
        checkpoint.save(saved, self.path / checkpoint.FOLDER / checkpoint.BEST)

    def best_return(self) -> float | None:
        """The score on this env of the best checkpoint, which may be newer than any other."""
        try:
            best = checkpoint.load(self.path, best=True, groups=["model"])
        except InputError:
            return None
        then, now = (_task(s) for s in (best.settings, self.settings))
        return best.progress["best_return"] if then == now else None

    def conclude(self, figures: dict[str, Any]) -> dict[str, Any]:
        """Draw the curve, then write the summary, whose presence says that the run is over."""
        settings = self.settings
        draw_curve(self.path, f"{settings.method} on {settings.env}, seed {settings.seed}")
        summary = {
            "format_version": checkpoint.FORMAT_VERSION,
            **{name: getattr(settings, name) for name in ("method", "env", "seed", "steps")},
            **figures,
            "versions": {"python": platform.python_version()} | {n: version(n) for n in _LIBRARIES},
        }
        write_text(self.path / SUMMARY, json.dumps(summary, indent=2) + "\n")
        return summary

    def close(self) -> None:
        if hasattr(self, "logs"):
            self.logs.close()
        os.close(self._lock)
