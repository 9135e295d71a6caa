"""Episode mode: steps envs into RLlib's episode objects, for users' callbacks and connectors."""

import copy
import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from ray.rllib.core import Columns
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from ray.util.debug import log_once

from rllib_ugtc.core.models.policy import Policy
from rllib_ugtc.envs.batches import close_each, reset_one, step_each
from rllib_ugtc.envs.isolation import Isolation
from rllib_ugtc.envs.source import EnvSource
from rllib_ugtc.envs.spaces import ActionCodec, describe
from rllib_ugtc.envs.state import put_state, state_of
from rllib_ugtc.envs.stepper import Stepper
from rllib_ugtc.rllib.hooks import Hooks
from rllib_ugtc.rllib.pipelines import Pipelines, changing_only_rewards
from rllib_ugtc.sampling.evaluation import Evaluator, Score

MAX_KEPT_STEPS = 10_000  # of an unfinished episode, for `prev_episode_chunks`


class EpisodeBatch(VectorEnv):
    """A batch like any other, whose observations are those that the connectors give.

    `runner` gives the config, the worker's index, the module and the metrics logger.
    """

    def __init__(
        self, source: EnvSource, envs: list[gym.Env], runner: Any, *, borrowed: bool = False
    ) -> None:
        """`borrowed` envs belong to another batch: they are neither announced nor closed."""
        self.runner, self.envs, self.num_envs = runner, envs, len(envs)
        self.borrowed = borrowed
        try:
            self._set_up(source)
        except BaseException:
            self.close()
            raise

    def _set_up(self, source: EnvSource) -> None:
        runner, count = self.runner, self.num_envs
        # What users' code is shown, as in stock RLlib. Its members are stepped directly.
        makers = [partial(self.envs.__getitem__, index) for index in range(count)]
        runner.env = self.shown = SyncVectorEnv(makers, autoreset_mode=AutoresetMode.DISABLED)
        self.shown.closed = True  # or its finaliser would close them
        self.hooks = Hooks(runner.config, env_runner=runner, metrics_logger=runner.metrics)
        context = EnvContext(source.config, runner.worker_index, num_workers=source.num_workers)
        if not self.borrowed:
            self.hooks("on_environment_created", env=self.shown, env_context=context)
        self.pipelines = Pipelines(self.shown, runner)
        self.single_observation_space = self.pipelines.observation_space
        self.single_action_space = self.shown.single_action_space
        self.codec = ActionCodec(describe(self.single_action_space))
        self.episodes: list[Any] = [None] * count
        self.observations: list[Any] = [None] * count
        self.earlier: list[deque[Any]] = [deque() for _ in range(count)]
        self.unwatched: set[int] = set()  # envs whose episodes no hook is shown any more
        self._forget_sample()

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        if not options:
            self._forget_sample()
            self.unwatched.clear()
        chosen = np.flatnonzero(options["reset_mask"]).tolist() if options else range(self.num_envs)
        firsts = []
        for index in chosen:
            if options and not self.episodes[index].is_done:  # evaluation's own limit cut it
                self.episodes[index].is_truncated = True
                self._end(index)
            self.earlier[index].clear()
            self.episodes[index] = SingleAgentEpisode(
                observation_space=self.shown.single_observation_space,
                action_space=self.single_action_space,
            )
            self._call("on_episode_created", index)
            firsts.append(copy.deepcopy(reset_one(self.envs[index], seed and seed[index])))
            self.episodes[index].add_env_reset(*firsts[-1])
        observations, infos = map(list, zip(*firsts, strict=True))
        fresh = [self.episodes[index] for index in chosen]
        seen = self.pipelines.observations(fresh, obs=observations, infos=infos)
        for index, observation in zip(chosen, seen, strict=True):
            self.observations[index] = observation
            self._call("on_episode_start", index)
        return self.observations, {}

    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict]:
        kept, actions = self._actions(actions)
        observations, rewards, terminated, truncated, infos = step_each(self.envs, actions)
        step: dict[str, Any] = {
            Columns.OBS: copy.deepcopy(observations),  # an env may reuse its arrays
            Columns.ACTIONS: kept,
            Columns.REWARDS: rewards,
            Columns.INFOS: [dict(info) for info in infos],
            Columns.TERMINATEDS: terminated,
            Columns.TRUNCATEDS: truncated,
        }
        for index, episode in enumerate(self.episodes):
            *record, ends, cut = (column[index] for column in step.values())
            episode.add_env_step(*record, terminated=bool(ends), truncated=bool(cut))
            self.seen[index].append(self.observations[index])
        self.observations = self.pipelines.observations(self.episodes, **step)
        for index, episode in enumerate(self.episodes):
            self._call("on_episode_step", index)
            if episode.is_done:
                self._end(index)
        flags = step[Columns.TERMINATEDS], step[Columns.TRUNCATEDS]
        return self.observations, step[Columns.REWARDS], *flags, {}

    def end_sample(self) -> list[SingleAgentEpisode]:
        """Cut the episodes under way. Gives all since the last cut, by env and then by time."""
        config = self.runner.config
        for index, episode in enumerate(self.episodes):
            self.episodes[index] = episode.cut(config.episode_lookback_horizon)
            if len(episode) and index not in self.unwatched:
                self.chunks[index].append(episode)
                if "on_episode_end" in config.hooks:
                    self._keep(episode, self.earlier[index])
        samples = [chunk.to_numpy() for chunks in self.chunks for chunk in chunks]
        call = partial(self.hooks, "on_sample_end", samples=samples)
        if "on_sample_end" in config.hooks:
            changing_only_rewards("on_sample_end", samples, call)
        return samples

    def revised_rewards(self) -> np.ndarray:
        """End the sample, and give its rewards [T, N] as callbacks and connectors leave them."""
        seen = [observation for observations in self.seen for observation in observations]
        rewards = self.pipelines.rewards(self.end_sample(), seen)
        self._forget_sample()
        return rewards.astype(np.float64).reshape(self.num_envs, -1).T.copy()

    def get_env_state(self) -> Any:
        """Between samples an episode is only its look-back, which its buffers' `data` hold."""
        columns = "observations", "actions", "rewards", "infos"
        episodes = [
            {name: list(getattr(e, name).data) for name in columns} | {"t_started": e.t}
            for e in self.episodes
        ]
        custom = [episode.custom_data for episode in self.episodes]
        return [state_of(env) for env in self.envs], episodes, custom, self.observations

    def set_env_state(self, state: Any) -> None:
        *each, self.observations = state
        for index, (env, columns, custom) in enumerate(zip(*each, strict=True)):
            put_state(self.envs[index], env)
            fresh = self.episodes[index]
            self.episodes[index] = SingleAgentEpisode(
                fresh.id_,
                observation_space=fresh.observation_space,
                action_space=fresh.action_space,
                **columns,
            )
            self.episodes[index].custom_data.update(custom)

    def close_extras(self, **kwargs: Any) -> None:
        if not self.borrowed:
            close_each(self.envs)

    def _actions(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For the episodes, where ±1 are a Box's bounds, and for the envs."""
        codec = self.codec
        kept = actions if codec.choices else codec.encode(actions).reshape(actions.shape)
        if not self.pipelines.outward:
            return kept, actions
        batch = self.pipelines.actions(self.episodes, kept)
        kept = np.asarray(batch[Columns.ACTIONS])
        actions = kept if codec.choices else codec.decode(kept.reshape(len(kept), -1))
        return kept, np.asarray(batch.get(Columns.ACTIONS_FOR_ENV, actions))

    def _end(self, index: int) -> None:
        self._call("on_episode_end", index, prev_episode_chunks=list(self.earlier[index]))
        if index not in self.unwatched:
            self.chunks[index].append(self.episodes[index])

    def _keep(self, chunk: SingleAgentEpisode, earlier: deque[Any]) -> None:
        earlier.append(chunk)
        while chunk.t - earlier[0].t >= MAX_KEPT_STEPS:
            earlier.popleft()
            if log_once("prev_episode_chunks"):
                logging.getLogger(__name__).warning(
                    "prev_episode_chunks holds only an episode's last %d steps", MAX_KEPT_STEPS
                )

    def _forget_sample(self) -> None:
        self.chunks: list[list[Any]] = [[] for _ in self.envs]
        self.seen: list[list[Any]] = [[] for _ in self.envs]

    def _call(self, hook: str, index: int, **more: Any) -> None:
        if index in self.unwatched:
            return
        episode, module = self.episodes[index], self.runner.module
        self.hooks(hook, episode=episode, env=self.shown, env_index=index, rl_module=module, **more)


def stand_in(config: Any, module: Any = None, **changes: Any) -> Any:
    """What an EpisodeBatch and users' code need of a runner, where there is none."""
    config = copy.copy(config)
    vars(config).update(changes)
    metrics = MetricsLogger(root=True)
    return SimpleNamespace(config=config, module=module, worker_index=0, metrics=metrics)


class EpisodeEvaluator(Evaluator):
    """Evaluates behind connectors of its own, which start from the state of training's."""

    def __init__(self, source: EnvSource, batch: EpisodeBatch, training: Any) -> None:
        """`training` is the runner in this process, if there is one."""
        self.batch, self.training = batch, training
        settings = batch.runner.config.settings
        super().__init__(source, settings, settings.evaluation_duration, batch)

    @contextmanager
    def _single(self) -> Iterator[Stepper]:
        runner = stand_in(self.batch.runner.config, self.batch.runner.module)
        with Isolation(0):
            batch = EpisodeBatch(self.source, self.batch.envs[:1], runner, borrowed=True)
        yield Stepper(self.source, 1, batch)

    def _retire(self, stepper: Stepper, env: int) -> None:
        """Or custom metrics would favour the short episodes that it plays meanwhile."""
        assert isinstance(stepper.envs, EpisodeBatch)
        stepper.envs.unwatched.add(env)

    def _play(
        self, model: Policy, stepper: Stepper, seeds: list[int], quotas: np.ndarray, limit: int
    ) -> tuple[Score, list[int]]:
        batch = stepper.envs
        assert isinstance(batch, EpisodeBatch)
        if self.training:
            batch.pipelines.take(self.training.pipelines.states())
        score, cut = super()._play(model, stepper, seeds, quotas, limit)
        with Isolation(seeds[0]):
            batch.end_sample()
        score.custom = batch.runner.metrics.compile()
        return score, cut


def build_evaluator(
    source: EnvSource, config: Any, module: Any, training: Any, count: int | None = None
) -> Evaluator:
    """On `count` new copies, whose indices follow training's, or else on those of `training`."""
    settings = config.settings
    first = settings.num_envs_per_env_runner
    if not config.needs_episodes:
        envs = source.batch(count, first=first) if count else training.collector.stepper.envs
        return Evaluator(source, settings, settings.evaluation_duration, envs)
    members = source.several(count, first=first) if count else training.collector.stepper.envs.envs
    runner = stand_in(config, module, in_evaluation=True)
    batch = EpisodeBatch(source, members, runner, borrowed=not count)
    return EpisodeEvaluator(source, batch, training)
