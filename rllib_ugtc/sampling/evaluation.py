"""Scores a policy on episodes of its own, leaving training's envs and random streams alone."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from rllib_ugtc.core import seeding
from rllib_ugtc.core.acceleration.graphs import Graphed
from rllib_ugtc.core.models.policy import Policy
from rllib_ugtc.envs.source import EnvSource
from rllib_ugtc.envs.stepper import Stepper
from rllib_ugtc.settings.schema import Settings

MAX_ENVS = 10
MAX_BULLET_ENVS = 2  # each holds 25 MiB


@dataclass
class Score:
    returns: np.ndarray
    lengths: np.ndarray
    custom: dict[str, Any] = field(default_factory=dict)  # what users' callbacks logged

    def as_dict(self) -> dict[str, float]:
        return {
            "return_mean": float(self.returns.mean()),
            "return_std": float(self.returns.std()),
            "length_mean": float(self.lengths.mean()),
            "episodes": len(self.returns),
        }


class Evaluator:
    """Plays the most likely actions. Each env owes a fixed number of episodes: taking the first
    ones to finish would favour short episodes."""

    def __init__(
        self,
        source: EnvSource,
        settings: Settings,
        episodes: int,
        stepper: Callable[[int], Stepper] | None = None,
    ) -> None:
        """`stepper` makes that many envs, in place of the source's own batch."""
        self.seed = settings.seed
        self.limit = source.time_limit or settings.evaluation_max_episode_steps
        self.own_limit = source.time_limit is None
        count = min(episodes, MAX_BULLET_ENVS if source.uses_pybullet else MAX_ENVS)
        self.quotas = (episodes + np.arange(count)) // count
        with seeding.borrowed_globals(0):
            self.stepper = stepper(count) if stepper else Stepper(source, count)

    def score(self, model: Policy, *, fresh: bool = False) -> Score:
        """Every call meets the same starts, so that scores compare. `fresh` takes others, on
        which no policy was chosen as the best."""
        stepper, owed = self.stepper, self.quotas.copy()
        stream = seeding.Stream.FINAL_EVALUATION if fresh else seeding.Stream.EVALUATION
        first, *seeds = seeding.seeds(self.seed, stream, count=1 + stepper.count)
        act, kept = Graphed(model.act), []
        with seeding.borrowed_globals(first), torch.inference_mode():
            stepper.reset(seeds)
            while owed.any():
                actions = act(torch.from_numpy(stepper.observations)).numpy()
                if stepper.step(actions, self.limit).ended is not None:
                    done = stepper.take_finished()
                    for env, *outcome in zip(done.envs, done.returns, done.lengths, strict=True):
                        if owed[env]:
                            owed[env] -= 1
                            kept.append(outcome)
        returns, lengths = np.array(kept).T
        if self.own_limit and (cut := np.count_nonzero(lengths == self.limit)):
            self.own_limit = False  # said once is enough
            logging.getLogger(__name__).warning(
                "evaluation cut %d of %d episodes at evaluation_max_episode_steps=%d; if they "
                "end by themselves later, raise it",
                *(cut, len(lengths), self.limit),
            )
        return Score(returns, lengths)

    def close(self) -> None:
        self.stepper.close()
