"""What the report knows of one run, and the parts of a run's files that it reads."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import PurePosixPath
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

# The limit keeps squares finite.
Number = Annotated[float, Field(allow_inf_nan=False, gt=-1e100, lt=1e100)]


class Identity(BaseModel):
    method: str
    env: str
    seed: int


class Listed(Identity):
    """A trial as `sweep.json` lists it."""

    folder: PurePosixPath
    variant: str = ""
    settings: dict[str, Any] = {}


class Listing(BaseModel):
    format_version: int
    trials: list[Listed]


class Summary(Identity):
    steps: int = 0
    env_steps: int
    eval_return_mean: Number
    train_seconds: Number | None = None
    wall_seconds: Number | None = None


class Level(BaseModel):
    level: Number
    coverage: Number
    width: Number


class Calibration(BaseModel):
    coverage: Number
    width: Number
    mse: float | None = None
    kl: float | None = None
    interval_score: float | None = None
    levels: list[Level] = []


class Status(StrEnum):
    """In the order that the page lists them."""

    MISSING = "missing"
    DAMAGED = "damaged"
    STOPPED = "stopped early"
    REPEATED = "repeated seed"
    UNLISTED = "not in the sweep"
    FINISHED = "finished"


class Entry(NamedTuple):
    """One thing under comparison. Its runs on a task differ by their seed alone."""

    method: str
    variant: str = ""

    def __str__(self) -> str:
        return f"{self.method} ({self.variant})" if self.variant else self.method

    @property
    def backbone(self) -> str:
        return self.method.rpartition("-")[2]


@dataclass
class Run:
    folder: PurePosixPath
    sweep: PurePosixPath | None = None  # the folder of the sweep that lists it
    method: str = ""
    env: str = ""
    seed: int | None = None
    variant: str = ""
    chosen: dict[str, Any] = field(default_factory=dict)  # the settings behind `variant`
    status: Status = Status.MISSING
    remarks: list[str] = field(default_factory=list)
    config: dict[str, Any] | None = None
    summary: Summary | None = None
    metrics: dict[str, np.ndarray] = field(default_factory=dict)
    calibration: Calibration | None = None

    @property
    def entry(self) -> Entry:
        return Entry(self.method, self.variant)

    def identify(self, source: Identity) -> None:
        self.method, self.env, self.seed = source.method, source.env, source.seed

    def set_aside(self, status: Status, reason: str) -> None:
        self.status = status
        self.remarks.append(reason)

    def series(self, x: str, y: str) -> tuple[np.ndarray, np.ndarray]:
        """Two columns of `metrics.csv`, at the rows that hold both."""
        if not self.metrics:
            return np.empty(0), np.empty(0)
        held = np.isfinite(self.metrics[x]) & np.isfinite(self.metrics[y])
        return self.metrics[x][held], self.metrics[y][held]
