"""The EnvRunner: whole rollouts in columns, where RLlib's own builds episodes step by step."""

import logging
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

from ray.rllib.core import COMPONENT_RL_MODULE, DEFAULT_MODULE_ID
from ray.rllib.env.env_runner import EnvRunner
from ray.util.debug import log_once

from rllib_ugtc.core import seeding
from rllib_ugtc.core.acceleration.kernels import torch_threads
from rllib_ugtc.core.data.rollout import Rollout
from rllib_ugtc.envs.isolation import Isolation
from rllib_ugtc.envs.source import EnvSource
from rllib_ugtc.envs.stepper import Episodes, Stepper
from rllib_ugtc.envs.watchdog import Watchdog
from rllib_ugtc.rllib.cluster.resources import own_cores
from rllib_ugtc.rllib.connector import AdvantageConnector
from rllib_ugtc.rllib.episodes import EpisodeBatch, build_evaluator
from rllib_ugtc.rllib.module import module_spec
from rllib_ugtc.rllib.pipelines import Pipelines
from rllib_ugtc.runs.checkpoint import Arrays
from rllib_ugtc.runs.signals import unblock_for_children
from rllib_ugtc.sampling.collector import Collector
from rllib_ugtc.sampling.evaluation import Evaluator, Score
from rllib_ugtc.settings.schema import Settings


@dataclass
class SampleResult:
    rollout: Rollout
    episodes: Episodes
    metrics: dict[str, Any]  # what users' callbacks and connectors logged


class ColumnarEnvRunner(EnvRunner):
    env: Any
    pipelines: Pipelines | None  # in episode mode

    def __init__(self, *, config: Any, env_creator: EnvSource, **kwargs: Any) -> None:
        super().__init__(config=config, **kwargs)
        if self.worker_index:
            unblock_for_children()
        self.settings: Settings = config.settings
        # The local runner and the first remote one share their streams, and so their results.
        self.index = max(self.worker_index - 1, 0)
        self.source, self.env = env_creator, None
        self.make_env()
        try:
            self.module = module_spec(self.settings, *self.get_spaces()[DEFAULT_MODULE_ID]).build()
        except BaseException:
            self.stop()
            raise
        self.connector = AdvantageConnector()
        self.iteration = 0

    def make_env(self) -> None:
        """Build the envs. Called again, it replaces them by ones with `self.config.env_config`."""
        source, count = self.source, self.settings.num_envs_per_env_runner
        states = {}
        if self.env is not None:
            source = replace(source, config=dict(self.config.env_config))
            states = self.pipelines.states() if self.pipelines else {}
            self.stop()
        batch, cores = None, self.settings.bullet_processes or own_cores()
        (seed,) = seeding.seeds(self.settings.seed, seeding.Stream.CONSTRUCTION, self.index)
        with Isolation(seed):
            if self.config.needs_episodes:
                batch = EpisodeBatch(source, source.several(count, self.worker_index), self)
            stepper = Stepper(source, count, batch or source.batch(count, self.worker_index, cores))
        self._lent: Evaluator | None = None
        self.env = batch.shown if batch else stepper.envs
        self.pipelines = batch.pipelines if batch else None
        if self.pipelines:
            self.pipelines.take(states)
        revised = batch.revised_rewards if batch else None
        self.collector = Collector(stepper, self.settings, self.index, revised)

    def collect(self, iteration: int, weights: Arrays | None = None) -> SampleResult:
        """One rollout. The weights come with the call, so a runner can never hold stale ones."""
        self.iteration = iteration
        if weights is not None:
            self.module.set_state(weights)
        with torch_threads(self.settings.num_threads):
            rollout = self.sample()
        metrics = self.metrics.reduce() if self.pipelines else {}
        return SampleResult(rollout, self.collector.stepper.take_finished(), metrics)

    def sample(self, **_: Any) -> Rollout:
        rollout = self.collector.collect(self.module.model, self.iteration)
        stream = self.settings.seed, seeding.Stream.GATE, self.index, self.iteration
        shared = {
            "generator": seeding.generator(*stream) if self.settings.gate == "shuffled" else None
        }
        self.iteration += 1
        return self.connector(rl_module=self.module, batch=rollout, episodes=[], shared_data=shared)

    def evaluator(self) -> Evaluator:
        """On this runner's own envs, where there is no room for others."""
        if self._lent is None:
            with Isolation(0):
                self._lent = build_evaluator(self.source, self.config, self.module, self)
        return self._lent

    def evaluate(self, weights: Arrays | None = None, **options: Any) -> Score:
        """Training goes on where it was if the envs offer their state, else with new episodes."""
        if weights is not None:
            self.module.set_state(weights)
        state, evaluator = self.collector.get_state(), self.evaluator()
        if self.collector.started and not state and log_once(f"lent {self.source.name}"):
            logging.getLogger(__name__).warning(
                "there is no room for another copy of %s, so evaluation borrows training's, whose "
                "episodes then start afresh; with get_env_state and set_env_state they would go on",
                self.source.name,
            )
        with ExitStack() as exits:
            exits.callback(self.collector.set_state, state)
            if self.worker_index:  # the main process has a watchdog already
                watchdog = exits.enter_context(closing(Watchdog(self.settings.sample_timeout_s)))
                exits.enter_context(watchdog.watching(evaluator))
            with torch_threads(self.settings.num_threads):
                return evaluator.score(self.module.model, **options)

    def get_envs(self) -> Arrays:
        """This runner's part of a checkpoint's group `envs`."""
        return {f"{self.index}.{name}": array for name, array in self.collector.get_state().items()}

    def set_envs(self, group: Arrays) -> None:
        prefix = f"{self.index}."
        own = [name for name in group if name.startswith(prefix)]
        self.collector.set_state({name.removeprefix(prefix): group[name] for name in own})

    def get_state(self, *_: Any, **__: Any) -> dict[str, Any]:
        return {COMPONENT_RL_MODULE: {DEFAULT_MODULE_ID: self.module.get_state()}}

    def set_state(self, state: dict[str, Any]) -> None:
        self.module.set_state(state[COMPONENT_RL_MODULE][DEFAULT_MODULE_ID])

    def get_spaces(self) -> dict[str, Any]:
        envs = self.collector.stepper.envs
        return {DEFAULT_MODULE_ID: (envs.single_observation_space, envs.single_action_space)}

    def assert_healthy(self) -> None:
        assert self.env is not None

    def stop(self) -> None:
        self.collector.stepper.close()
