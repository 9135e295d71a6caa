"""Decides, iteration by iteration, what goes into a run folder."""

import time
from collections.abc import Callable
from typing import Any

from rllib_ugtc.core.algorithms.diagnostics import Diagnostics
from rllib_ugtc.runs.checkpoint import Checkpoint
from rllib_ugtc.runs.folder import RunFolder
from rllib_ugtc.runs.progress import Progress, episode_figures

MAX_ROWS = 500  # a run of tiny iterations would otherwise spend its time logging

type Score = dict[str, Any]  # an evaluation's figures, with `return_mean` among them


class Recorder:
    def __init__(
        self, folder: RunFolder, snapshot: Callable[..., Checkpoint], saved_steps: int
    ) -> None:
        self.folder, self.snapshot, self.saved_steps = folder, snapshot, saved_steps
        self.summary: dict[str, Any] | None = None
        self.row_interval = -(-folder.settings.iterations // MAX_ROWS)
        self.following = False  # whether the folder's history leads to the state in memory
        self.replaced = False  # whether a restore has replaced the state that the folder gave

    def begin(self, progress: Progress) -> None:
        self.folder.begin(progress.env_steps, progress.env_steps - bool(progress.unrecorded))
        self.summary = None
        best = self.folder.best()
        progress.best_return = best.best_return
        progress.best_length, progress.best_is_cut = best.best_length, best.best_is_cut
        if best.env_steps > progress.env_steps:
            progress.evaluation_cut = best.evaluation_cut
        self.saved_steps, self.saved_time = progress.env_steps, time.monotonic()
        self.following = True

    def leave(self) -> None:
        """The state in memory is about to be restored from elsewhere, or from earlier on."""
        self.following, self.replaced = False, True

    def follow(self, progress: Progress) -> None:
        """Make the folder go on from the state in memory."""
        if not self.following:
            if self.replaced:
                self.folder.save(self.snapshot(), prune=False)
            self.begin(progress)

    def record(
        self,
        progress: Progress,
        diagnostics: Diagnostics,
        score: Score | None,
        *,
        length: int = 0,
        is_cut: bool = False,
    ) -> None:
        """`length` and `is_cut` are of the score's longest episode."""
        settings = self.folder.settings
        last = progress.ends_budget(settings)
        if score or last or progress.iteration % self.row_interval == 0:
            row = {
                **vars(progress),
                **episode_figures(progress.returns, progress.lengths),
                **diagnostics.scalars,
                **_figures(score),
                "steps_per_second": progress.env_steps / progress.train_seconds,
            }
            self.folder.log(row, diagnostics.gate_histogram)
        if score and progress.is_beaten_by(score["return_mean"], length, is_cut=is_cut):
            progress.best_length, progress.best_is_cut = length, is_cut
            progress.best_return = score["return_mean"]
            self.folder.save_best(self.snapshot(brief=True))
        if time.monotonic() - self.saved_time >= settings.checkpoint_seconds:
            self.save(progress)

    def save(self, progress: Progress, *, again: bool = False) -> None:
        if self.following and (again or progress.env_steps != self.saved_steps):
            self.folder.save(self.snapshot())
            self.saved_steps, self.saved_time = progress.env_steps, time.monotonic()

    def outdated(self, progress: Progress) -> bool:
        """Whether the folder has a summary, and it is of an earlier policy."""
        concluded = self.following and self.summary and self.summary["env_steps"]
        return bool(concluded) and concluded != progress.env_steps

    def conclude(self, progress: Progress, score: Score) -> dict[str, Any]:
        """`score` is the final policy's, on fresh episodes."""
        if progress.best_return is None:  # the final policy is the only one scored
            self.folder.save_best(self.snapshot(brief=True))
        names = ("env_steps", "train_seconds", "wall_seconds")
        self.summary = self.folder.conclude(
            {name: getattr(progress, name) for name in names}
            | _figures(score)
            | {"best_eval_return_mean": progress.best_return}
        )
        return self.summary


def _figures(score: Score | None) -> dict[str, float]:
    return {f"eval_{name}": value for name, value in score.items()} if score else {}
