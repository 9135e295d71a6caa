"""A stage trains one run folder from its newest checkpoint to a number of env steps.

A trial is one stage, or one for each rung or generation. Every stage ends as a run does, with a
summary, so any process can take the next one and nothing but the folder has to survive a crash.
"""

import json
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rllib_ugtc.runs import checkpoint
from rllib_ugtc.runs.files import WriteError
from rllib_ugtc.runs.folder import CALIBRATION, SUMMARY
from rllib_ugtc.settings.schema import Settings
from rllib_ugtc.tune.plan import Trial
from rllib_ugtc.tune.storage import Mirror, Storage

ERROR = "error.txt"


@dataclass(frozen=True)
class Stage:
    folder: str
    settings: Settings
    until: int
    calibrate: bool

    @staticmethod
    def of(trial: Trial) -> Stage:
        candidate, settings = trial.candidate, trial.settings
        calibrate = candidate.arm.file.calibrate and candidate.is_last_stage and settings.parts.lt
        return Stage(trial.folder, settings, candidate.until, calibrate)

    def standing(self, read: Callable[[str], bytes | None]) -> Standing:
        """As the run folder's files tell it."""
        try:
            summary = json.loads(read(SUMMARY) or b"")
        except ValueError:
            return Standing(0)
        steps = summary["env_steps"]
        over = steps >= self.until and not (self.calibrate and read(CALIBRATION) is None)
        return Standing(steps, summary["eval_return_mean"] if over else None)


@dataclass(frozen=True)
class Standing:
    env_steps: int
    score: float | None = None  # once the stage is over
    error: str | None = None


class Training:
    """A stage under way in this process."""

    def __init__(self, stage: Stage, storage: Storage) -> None:
        self.stage, self.storage = stage, storage
        self._exits = ExitStack()
        self._algorithm: Any = None
        self._path: Path | None = None
        self._mirror: Mirror | None = None
        self._newest: list[Path] = []

    def advance(self, seconds: float) -> Standing:
        """Train for about that long. At the stage's end, complete and close the folder."""
        deadline = time.monotonic() + seconds
        path = self._path or self._open()
        if algorithm := self._algorithm:
            while algorithm.progress.env_steps < self.stage.until:
                algorithm.train()
                if time.monotonic() >= deadline:
                    if self._mirror and self._newest != (newest := checkpoint.series(path)):
                        self._mirror.push(SUMMARY)
                        self._newest = newest
                    return Standing(algorithm.progress.env_steps)
            if algorithm.recorder.summary is None:
                algorithm.finish()
            self._path = path = algorithm.recorder.folder.path  # it may have been renamed
        if self.stage.calibrate:
            from rllib_ugtc.agent.calibration import calibrate

            calibrate(path, {"env": self.stage.settings.env})  # the sweep file named it
        standing = self.stage.standing(self._read)
        self.close()
        return standing

    def fail(self, error: Exception) -> Standing:
        """Close the folder, and leave the traceback in it."""
        steps = self._algorithm.progress.env_steps if self._algorithm else 0
        trace = "".join(traceback.format_exception(error))
        with suppress(WriteError):  # the folder may be what failed
            self.close()
        with suppress(WriteError):
            self.storage.write(f"{self.stage.folder}/{ERROR}", trace.encode())
        return Standing(steps, error=headline(error))

    def close(self) -> None:
        """Save, and let go of the folder and of any remote runners and learners."""
        self._exits.close()

    def _open(self) -> Path:
        self.storage.remove(f"{self.stage.folder}/{ERROR}")
        if self.storage.is_uri:
            path = Path(self._exits.enter_context(tempfile.TemporaryDirectory(prefix="ugtc_")))
            self._mirror = Mirror(self.storage, self.stage.folder, path)
            self._exits.callback(self._mirror.push, SUMMARY)
        else:
            path = Path(self.storage.location, self.stage.folder)
        self._path = path
        if self.stage.standing(self._read).env_steps < self.stage.until:
            from rllib_ugtc.rllib.config import UGTCConfig

            config = UGTCConfig.of(self.stage.settings, run_dir=path, resume=True)
            self._algorithm = config.build_algo()
            self._exits.callback(self._algorithm.stop)
        return path

    def _read(self, name: str) -> bytes | None:
        assert self._path
        return (self._path / name).read_bytes() if (self._path / name).exists() else None


def headline(error: BaseException) -> str:
    """An exception in one line."""
    error = getattr(error, "cause", None) or error  # Ray wraps an actor's exception
    lines = str(error).strip().splitlines() or [""]
    ends = lines[0] if len(lines) == 1 else f"{lines[0]} … {lines[-1].strip()}"
    return f"{type(error).__name__}: {ends}"
