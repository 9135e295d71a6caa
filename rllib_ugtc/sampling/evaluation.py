"""Scores a policy on episodes of its own, leaving training's envs and random streams alone."""

import copy
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import TimeLimit

from rllib_ugtc.core import seeding
from rllib_ugtc.core.models.policy import Policy
from rllib_ugtc.envs.batches import EnvList
from rllib_ugtc.envs.copies import open_copies
from rllib_ugtc.envs.isolation import Isolation
from rllib_ugtc.envs.source import EnvSource
from rllib_ugtc.envs.spaces import ActionCodec, ObservationCodec, check_same_layout
from rllib_ugtc.envs.state import layers_of, members_of
from rllib_ugtc.envs.stepper import Stepper
from rllib_ugtc.runs.progress import Progress
from rllib_ugtc.settings.schema import Settings

MAX_ENVS = 10
MAX_BULLET_ENVS = 2  # each holds 25 MiB
ENDLESS = 10_000  # steps, after which an episode is taken never to end
ENDLESS_SHARE = 0.02  # of the run's steps, for one evaluation of such episodes
SPARING_SHARE = 0.1  # likewise, at most, so as not to cut shorter than the best policy played
SHORTEST_CUT = 50
NOISE_BLOCK = 256  # steps whose action noise is drawn at once


@dataclass
class Score:
    returns: np.ndarray
    lengths: np.ndarray
    custom: dict[str, Any] = field(default_factory=dict)  # what users' callbacks logged
    cut: int | None = None  # the length at which some of the episodes were cut

    def as_dict(self) -> dict[str, float]:
        return {
            "return_mean": float(self.returns.mean()),
            "return_std": float(self.returns.std()),
            "length_mean": float(self.lengths.mean()),
            "episodes": len(self.returns),
        }


class Evaluator:
    """Each env owes a fixed number of episodes: taking the first ones to finish would favour short
    episodes."""

    def __init__(
        self, source: EnvSource, settings: Settings, episodes: int, envs: VectorEnv
    ) -> None:
        self.source, self.settings, self.name = source, settings, source.name
        self.stepper = Stepper(source, envs.num_envs, envs)
        self.quotas = (episodes + np.arange(envs.num_envs)) // envs.num_envs
        self.declared_limit = time_limit(source, envs)
        self.fixed_limit = self.declared_limit or settings.evaluation_max_episode_steps
        self.clock = 0  # for the watchdog
        self._reach = 0  # a length that episodes have been seen to need
        self._warned = False

    def act_as(self, observations: ObservationCodec, actions: ActionCodec) -> None:
        """Read and drive the env as a saved agent does, whose env may have changed since."""
        own = self.stepper.observation_codec, self.stepper.action_codec
        check_same_layout(
            observations.description, own[0].description, "observation", any_order=True
        )
        check_same_layout(actions.description, own[1].description, "action")
        actions = copy.copy(actions)
        if not actions.choices:
            ends = actions.low, actions.high
            actions.low, actions.high = (end.clip(own[1].low, own[1].high) for end in ends)
        self.stepper.observation_codec, self.stepper.action_codec = observations, actions

    def score(
        self, model: Policy, *, fresh: bool = False, longest: int = 0, cut_at: int | None = None
    ) -> Score:
        """Every call meets the same starts, so that scores compare. `fresh` takes others, on
        which no policy was chosen as the best. `longest` is of the episodes that were seen to end
        lately, and `cut_at` is the run's cut, once it has met endless ones."""
        stream = seeding.Stream.FINAL_EVALUATION if fresh else seeding.Stream.EVALUATION
        seeds = seeding.seeds(self.settings.seed, stream, count=1 + self.stepper.count)
        # Where episodes can end, a final policy's may do so beyond the run's cut.
        settled = bool(self.fixed_limit or (cut_at and not (fresh and longest)))
        limit = self.fixed_limit or cut_at or self._limit(max(2 * longest, self._reach))
        while True:
            score, cut = self._play(model, self.stepper, seeds, self.quotas, limit)
            if settled or not cut:
                break
            if limit < ENDLESS and (length := self._follow(model, [seeds[0], seeds[1 + cut[0]]])):
                self._reach = limit = self._limit(2 * max(limit, length))
                continue
            if limit == (endless := cut_at or self._limit(longest)):
                break
            limit, settled = endless, True
        score.cut = limit if cut else None
        if cut and not (self.declared_limit or self._warned):
            self._warned = True
            logging.getLogger(__name__).warning(
                "evaluation cut %d of %d episodes at %d steps; to score more of them, set "
                "evaluation_max_episode_steps",
                *(len(cut), len(score.lengths), limit),
            )
        return score

    def close(self) -> None:
        self.stepper.close()

    def _limit(self, needed: int) -> int:
        settings = self.settings
        share = int(ENDLESS_SHARE * settings.steps / settings.evaluation_duration)
        return min(max(share, needed, SHORTEST_CUT), ENDLESS)

    def _follow(self, model: Policy, seeds: list[int]) -> int | None:
        """One episode's length, if it ends, at a tenth of the cost of following them all."""
        with self._single() as stepper:
            score, unended = self._play(model, stepper, seeds, np.ones(1, int), ENDLESS)
        return None if unended else int(score.lengths[0])

    @contextmanager
    def _single(self) -> Iterator[Stepper]:
        """One of the envs by itself, or one more where they can be stepped only together."""
        envs = self.stepper.envs
        borrowed = envs.num_envs == 1 or type(envs) is EnvList
        if envs.num_envs > 1 and borrowed:
            envs = EnvList(members_of(envs)[:1])
            envs.closed = True  # or its finaliser would close that env
        elif envs.num_envs > 1:
            with Isolation(0):
                envs = self.source.batch(1)
        stepper = Stepper(self.source, 1, envs)
        stepper.observation_codec = self.stepper.observation_codec
        stepper.action_codec = self.stepper.action_codec
        try:
            yield stepper
        finally:
            if not borrowed:
                stepper.close()

    def _play(
        self, model: Policy, stepper: Stepper, seeds: list[int], quotas: np.ndarray, limit: int
    ) -> tuple[Score, list[int]]:
        """Also gives the env of each episode that was cut at `limit`."""
        act, inference = model.acting(), torch.inference_mode()
        noises = self._noises(model, stepper.count, seeds[0])
        owed, kept, cut = quotas.copy(), [], []
        with Isolation(seeds[0], stepper.envs):
            stepper.reset(seeds[1:])
            for env in np.flatnonzero(owed == 0).tolist():
                self._retire(stepper, env)
            while owed.any():
                with inference:
                    actions = act(torch.from_numpy(stepper.observations), *next(noises)).numpy()
                step = stepper.step(actions, limit)
                self.clock += 1
                if step.ended is None:
                    continue
                done = stepper.take_finished()
                for env, total, length in zip(done.envs, done.returns, done.lengths, strict=True):
                    if owed[env]:
                        owed[env] -= 1
                        kept.append((total, length))
                        cut += [env] * bool(stepper.cut[env])
                        if not owed[env]:
                            self._retire(stepper, env)
        return Score(*np.array(kept).T), cut

    def _retire(self, stepper: Stepper, env: int) -> None:
        """This env plays on with the others, but none of its further episodes counts."""

    def _noises(self, model: Policy, count: int, seed: int) -> Iterator[tuple[torch.Tensor, ...]]:
        """What `act` takes besides the observations, step by step."""
        generator = seeding.generator(seed, seeding.Stream.ACTIONS)
        while True:
            if self.settings.evaluation_explore:
                yield from zip(model.distribution.noise(NOISE_BLOCK, count, generator))
            else:
                yield ()


def spared_length(settings: Settings, progress: Progress) -> int:
    """A cut that spares the best policy's episodes leaves its score comparable."""
    affordable = int(SPARING_SHARE * settings.steps / settings.evaluation_duration)
    best = 0 if progress.best_is_cut else min(progress.best_length, affordable)
    return max([best, *progress.lengths])


def time_limit(source: EnvSource, envs: VectorEnv) -> int | None:
    """The limit that the env declares, by its registration or by a wrapper."""
    layers = [layer for env in members_of(envs) for layer in layers_of(env)]
    limits = [layer._max_episode_steps for layer in layers if isinstance(layer, TimeLimit)]
    return max([source.time_limit or 0, *limits]) or None


def useful_copies(source: EnvSource, episodes: int) -> int:
    return min(episodes, MAX_BULLET_ENVS if source.uses_pybullet else MAX_ENVS)


def standalone_evaluator(source: EnvSource, settings: Settings) -> Evaluator:
    """In a process that has no training envs, on the copies that a run's evaluation would use."""
    episodes = settings.evaluation_duration
    envs = open_copies(source, useful_copies(source, episodes), settings.num_envs_per_env_runner)
    return Evaluator(source, settings, episodes, envs)


def shortfall(settings: Settings, mean: float, std: float, training: Sequence[float]) -> str | None:
    """Points out a score of the most likely actions that lies far below training's returns."""
    if settings.evaluation_explore or len(training) < 10:
        return None
    level, spread = float(np.mean(training)), float(np.std(training))
    # A few stuck episodes widen evaluation's spread, and must not hide behind it.
    error = math.sqrt(
        spread**2 / len(training) + min(std, spread) ** 2 / settings.evaluation_duration
    )
    if level - mean <= max(3 * error, spread, 0.25 * abs(level)):
        return None
    return (
        f"The most likely actions score {mean:.4g}, far below the {level:.4g} of training's drawn "
        "ones. The policy may rely on chance: score it with `ugtc evaluate --explore` or "
        "evaluation_explore=true, and act with explore=True"
    )
