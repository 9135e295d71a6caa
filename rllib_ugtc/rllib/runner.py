"""The EnvRunner: whole rollouts in columns, where RLlib's own builds episodes step by step."""

from dataclasses import dataclass
from typing import Any

from ray.rllib.core import COMPONENT_RL_MODULE, DEFAULT_MODULE_ID
from ray.rllib.env.env_runner import EnvRunner

from rllib_ugtc.collector import Collector
from rllib_ugtc.core import seeding
from rllib_ugtc.core.kernels import torch_threads
from rllib_ugtc.core.rollout import Rollout
from rllib_ugtc.envs.source import EnvSource
from rllib_ugtc.envs.stepper import Episodes, Stepper
from rllib_ugtc.rllib.connector import AdvantageConnector
from rllib_ugtc.rllib.module import module_spec
from rllib_ugtc.runs.checkpoint import Arrays
from rllib_ugtc.settings.schema import Settings


@dataclass
class Harvest:
    rollout: Rollout
    episodes: Episodes


class ColumnarEnvRunner(EnvRunner):
    def __init__(self, *, config: Any, env_creator: EnvSource, **kwargs: Any) -> None:
        super().__init__(config=config, **kwargs)
        self.settings: Settings = config.settings
        # The local runner and the first remote one share their streams, and so their results.
        self.index = max(self.worker_index - 1, 0)
        stepper = Stepper(env_creator, self.settings.num_envs_per_env_runner, self.worker_index)
        self.env = stepper.envs
        self.collector = Collector(stepper, self.settings, self.index)
        self.module = module_spec(self.settings, *self.get_spaces()[DEFAULT_MODULE_ID]).build()
        self.connector = AdvantageConnector()
        self.iteration = 0

    def collect(self, iteration: int, weights: Arrays | None = None) -> Harvest:
        """One rollout. The weights come with the call, so a runner can never hold stale ones."""
        self.iteration = iteration
        if weights is not None:
            self.module.set_state(weights)
        with torch_threads(self.settings.num_threads):
            return Harvest(self.sample(), self.collector.stepper.take_finished())

    def sample(self, **_: Any) -> Rollout:
        rollout = self.collector.collect(self.module.model, self.iteration)
        counters = self.index, self.iteration
        shared = {
            "generator": seeding.generator(self.settings.seed, seeding.Stream.GATE, *counters)
        }
        self.iteration += 1
        return self.connector(rl_module=self.module, batch=rollout, episodes=[], shared_data=shared)

    def restart_episodes(self) -> None:
        self.collector.started = False

    def get_state(self, *_: Any, **__: Any) -> dict[str, Any]:
        return {COMPONENT_RL_MODULE: {DEFAULT_MODULE_ID: self.module.get_state()}}

    def set_state(self, state: dict[str, Any]) -> None:
        self.module.set_state(state[COMPONENT_RL_MODULE][DEFAULT_MODULE_ID])

    def get_spaces(self) -> dict[str, Any]:
        return {
            DEFAULT_MODULE_ID: (self.env.single_observation_space, self.env.single_action_space)
        }

    def assert_healthy(self) -> None:
        assert self.env is not None

    def stop(self) -> None:
        self.env.close()
