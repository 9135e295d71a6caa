"""Users' ConnectorV2s, called as RLlib calls them. What would have no effect is refused."""

import copy
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tree
from gymnasium.vector import VectorEnv
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core import Columns
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.spaces import space_utils

from rllib_ugtc.errors import InputError
from rllib_ugtc.runs.checkpoint import Arrays
from rllib_ugtc.runs.packing import pack, unpack

CONNECTORS = ("_env_to_module_connector", "_module_to_env_connector", "_learner_connector")

Batch = dict[str, Any]
Episodes = list[SingleAgentEpisode]


class Pipelines:
    """`runner` gives the config, the module and the metrics logger."""

    def __init__(self, env: VectorEnv, runner: Any) -> None:
        self.runner, self.shared = runner, dict[str, Any]()
        self.explore = not runner.config.in_evaluation or runner.config.settings.evaluation_explore
        builder = AlgorithmConfig()
        vars(builder).update(runner.config.connectors)
        builder.add_default_connectors_to_env_to_module_pipeline = False
        builder.add_default_connectors_to_module_to_env_pipeline = False
        builder.add_default_connectors_to_learner_pipeline = False
        spaces = {
            "__env__": (env.observation_space, env.action_space),
            "__env_single__": (env.single_observation_space, env.single_action_space),
        }
        inward = builder.build_env_to_module_connector(env, spaces, "cpu")
        self.inward = inward.connectors
        self.observation_space = (
            inward.observation_space if inward else env.single_observation_space
        )
        self.outward = builder.build_module_to_env_connector(env, spaces).connectors
        both = self.observation_space, env.single_action_space
        self.learning = builder.build_learner_connector(*both).connectors
        self.all = [*self.inward, *self.outward, *self.learning]
        self.stateful = [c for c in self.all if type(c).get_state is not ConnectorV2.get_state]
        for connector in self.all:
            self._check(connector, env)

    def observations(self, episodes: Episodes, **step: Any) -> list[Any]:
        """What the policy sees of each episode's newest observation."""
        batch: Batch = {}
        for connector in self.inward:
            batch = self._call(connector, batch, episodes, {Columns.OBS}, **step)
        if Columns.OBS in batch:
            return space_utils.unbatch(_column(batch[Columns.OBS], episodes))
        return [episode.get_observations(-1) for episode in episodes]

    def actions(self, episodes: Episodes, chosen: np.ndarray) -> Batch:
        """`actions`, for which ±1 are a Box's bounds, and perhaps `actions_for_env`."""
        column = {(e.id_,): [action] for e, action in zip(episodes, chosen.copy(), strict=True)}
        batch = {Columns.ACTIONS: column}
        for connector in self.outward:
            allowed = {Columns.ACTIONS, Columns.ACTIONS_FOR_ENV}
            batch = self._call(connector, batch, episodes, allowed)
        return {name: _column(data, episodes) for name, data in batch.items()}

    def rewards(self, episodes: Episodes, seen: list[Any]) -> np.ndarray:
        """Of all the episodes' steps in turn, at which the policy had `seen` those observations."""
        batch: Batch = {}
        for connector in self.learning:
            allowed, name = {Columns.REWARDS, Columns.OBS}, type(connector).__name__
            call = partial(self._call, connector, batch, episodes, allowed)
            batch = changing_only_rewards(f"the learner connector {name}", episodes, call)
            if Columns.OBS in batch and not _same(
                _column(batch[Columns.OBS], episodes), space_utils.batch(seen)
            ):
                raise InputError(
                    f"the learner connector {name} gives other observations than the policy acted "
                    "on, which is not supported; change them in an env-to-module connector"
                )
        if Columns.REWARDS in batch:
            return np.asarray(_column(batch[Columns.REWARDS], episodes))
        return np.concatenate([episode.get_rewards() for episode in episodes])

    def get_state(self) -> Arrays:
        try:
            return pack(self.states()) if self.stateful else {}
        except TypeError as error:
            logging.getLogger(__name__).warning("cannot save the connectors' state: %s", error)
            return {}

    def set_state(self, state: Arrays) -> None:
        saved = unpack(state) if state else {}
        for name in self.states().keys() - saved.keys():
            logging.getLogger(__name__).warning("the checkpoint has no state for %s", name)
        self.take(saved)

    def states(self) -> dict[str, Any]:
        return {name: connector.get_state() for name, connector in self._named()}

    def take(self, states: dict[str, Any]) -> None:
        for name, connector in self._named():
            if name in states:
                connector.set_state(copy.deepcopy(states[name]))

    def _named(self) -> list[tuple[str, ConnectorV2]]:
        return [(f"{type(c).__name__} {n}", c) for n, c in enumerate(self.stateful, 1)]

    def _check(self, connector: ConnectorV2, env: VectorEnv) -> None:
        name = type(connector).__name__
        if isinstance(connector, MeanStdFilter):
            raise InputError(
                f"{name} is not supported: normalize_observations does its work, inside the "
                "policy and so in every checkpoint; remove it"
            )
        if connector.action_space != env.single_action_space:
            raise InputError(
                f"the connector {name} changes the action space, which is not supported; use a "
                "gymnasium.ActionWrapper"
            )
        if connector in self.stateful and self.runner.config.num_env_runners:
            raise InputError(
                f"the connector {name} has a state, and runners' states are never merged; set "
                "num_env_runners to 0"
            )

    def _call(
        self,
        connector: ConnectorV2,
        batch: Batch,
        episodes: Episodes,
        allowed: set[str],
        **more: Any,
    ) -> Batch:
        name, runner = type(connector).__name__, self.runner
        batch = connector(
            rl_module=runner.module, batch=batch, episodes=episodes, explore=self.explore,
            shared_data=self.shared, metrics=runner.metrics, **more,
        )  # fmt: skip
        if not isinstance(batch, dict):
            raise InputError(f"the connector {name} returned {batch!r}; return the batch")
        if unread := batch.keys() - allowed:
            raise InputError(
                f"the connector {name} writes the column '{min(unread)}', which nothing would "
                f"read; it may write {' and '.join(sorted(allowed))}"
            )
        return batch


def changing_only_rewards(who: str, episodes: Episodes, call: Callable[[], Any]) -> Any:
    """All else of a rollout is in its columns by now, and a change to it would be lost."""

    def rest() -> list[Any]:
        return [
            (e.get_observations(), e.get_actions(), e.is_terminated, e.is_truncated)
            for e in episodes
        ]

    before = copy.deepcopy(rest())
    result = call()
    if not _same(before, rest()):
        raise InputError(
            f"{who} changes the episodes in more than their rewards, which is not supported; use "
            "an env-to-module connector or a Gymnasium wrapper"
        )
    return result


def _column(data: Any, episodes: Episodes) -> Any:
    """A column of a connector's batch as arrays, in the order of the episodes."""
    if isinstance(data, dict) and (episodes[0].id_,) in data:
        data = [item for episode in episodes for item in data[episode.id_,]]
    if not isinstance(data, list):
        return data
    return space_utils.batch(data, individual_items_already_have_batch_dim="auto")


def _same(first: Any, second: Any) -> bool:
    first, second = tree.flatten(first), tree.flatten(second)
    return len(first) == len(second) and all(map(np.array_equal, first, second, strict=False))
