"""How far a run has come."""

import math
from dataclasses import dataclass, field
from typing import Any

from rllib_ugtc.settings.schema import Settings

WINDOW = 100


@dataclass
class Progress:
    iteration: int = 0
    env_steps: int = 0
    episodes: int = 0
    train_seconds: float = 0.0  # sampling and learning, without start-up or evaluation
    wall_seconds: float = 0.0
    best_return: float | None = None
    best_length: int = 0  # of the longest episode behind that score
    best_is_cut: bool = False  # whether evaluation cut that episode
    evaluation_cut: int | None = None  # for endless episodes, once there have been some
    returns: list[float] = field(default_factory=list)  # of the last WINDOW episodes
    lengths: list[int] = field(default_factory=list)
    # The latest update's diagnostics, until its evaluation is over and its row is written.
    unrecorded: dict[str, Any] | None = None

    def ends_budget(self, settings: Settings) -> bool:
        """Whether the latest rollout is the one that reached `steps`."""
        return 0 <= self.env_steps - settings.steps < settings.rollout_steps

    def is_beaten_by(self, mean: float, length: int, *, is_cut: bool) -> bool:
        """Whether a score is the new best. `length` and `is_cut` are of its longest episode."""
        if self.best_return is None:
            return True
        if is_cut and not self.best_is_cut:  # as if it went on at its rate, for as long as the best
            return mean * max(1, self.best_length / length) > self.best_return
        if self.best_is_cut and (
            length > self.best_length or (is_cut and length < self.best_length)
        ):
            return True  # the cut has changed, and the search starts again
        return mean >= self.best_return

    def add_episodes(self, returns: list[float], lengths: list[int]) -> None:
        self.episodes += len(returns)
        self.returns = (self.returns + returns)[-WINDOW:]
        self.lengths = (self.lengths + lengths)[-WINDOW:]


def episode_figures(returns: list[float], lengths: list[int]) -> dict[str, float]:
    """Under RLlib's names. NaN, as there, until an episode has ended."""
    figures = {}
    for name, values in (("return", returns), ("len", lengths)):
        figures[f"episode_{name}_mean"] = sum(values) / len(values) if values else math.nan
        figures[f"episode_{name}_min"] = min(values, default=math.nan)
        figures[f"episode_{name}_max"] = max(values, default=math.nan)
    return figures
