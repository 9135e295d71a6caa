"""Advantages from our critics: computed on the env runners, and put into the train batch.

RLlib runs an env runner's connectors step by step, before a fragment's later rewards are known.
So the env runners' share is a callback on the finished sample, and the connector, which is in the
learner pipeline, computes only what they could not.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core import DEFAULT_MODULE_ID, Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer
from ray.rllib.evaluation.postprocessing import Postprocessing
from torch import Tensor

from rllib_ugtc.core.advantages.estimators import AdvantageEstimate, scaled_advantages
from rllib_ugtc.errors import InputError
from rllib_ugtc.rllib.stock.fragments import Fragments, pack, unpack
from rllib_ugtc.rllib.stock.module import CriticRLModule

# Among an episode's extra model outputs: each step's reward, and then its packed estimate.
ESTIMATE = "critic_estimate"


def never_trained(policies_to_train: Any, module_id: str) -> bool:
    """A function decides batch by batch, so under one any policy may yet be trained."""
    listed = policies_to_train is not None and not callable(policies_to_train)
    return listed and module_id not in policies_to_train


def estimate_on_env_runner(*, env_runner: Any, samples: list[Any], **_: Any) -> None:
    """An `on_sample_end` callback, which leaves each step's estimate in its episode."""
    config, modules = env_runner.config, env_runner.module
    # A user's learner connector may change the observations that the critics are to read.
    if config.in_evaluation or config._learner_connector is not None:
        return
    by_module = defaultdict(list)
    for episode in ConnectorV2.single_agent_episode_iterator(samples, False):
        if len(episode):
            by_module[episode.module_id or DEFAULT_MODULE_ID].append(episode)
    trained = config.policies_to_train
    for module_id, episodes in by_module.items():
        module = modules[module_id] if isinstance(modules, MultiRLModule) else modules
        if never_trained(trained, module_id) or not isinstance(module, CriticRLModule):
            continue
        module.set_discounts(config.gamma, config.lambda_)
        rollout = Fragments.of_episodes(module, episodes).rollout(config.gamma)
        column = torch.cat([rollout.steps.rewards, pack(module.critic_model.estimate(rollout))], 1)
        starts = np.cumsum([len(episode) for episode in episodes])[:-1]
        for episode, rows in zip(episodes, np.split(column.numpy(), starts), strict=True):
            buffer = episode.extra_model_outputs[ESTIMATE] = InfiniteLookbackBuffer(list(rows))
            if episode.is_numpy:
                buffer.finalize()


class Estimated(NamedTuple):
    """One module's part of a train batch, with the estimate behind its advantages."""

    fragments: Fragments
    estimate: AdvantageEstimate
    batch: dict[str, Any]


class AdvantageConnector(ConnectorV2):
    """Takes the place of `GeneralAdvantageEstimation`, last in the learner pipeline.

    It writes the advantages and value targets of each `CriticRLModule`. `lambda_` is GAE's, and
    does not apply to UGTC.
    """

    def __init__(
        self,
        input_observation_space: Any = None,
        input_action_space: Any = None,
        *,
        gamma: float,
        lambda_: float,
    ) -> None:
        super().__init__(input_observation_space, input_action_space)
        self.gamma, self.lambda_ = gamma, lambda_
        self.latest: dict[str, Estimated] = {}  # by module id, for the Learner

    def __call__(
        self, *, rl_module: MultiRLModule, batch: dict[str, Any], **_: Any
    ) -> dict[str, Any]:
        self.latest = {}
        for module_id, columns in batch.items():
            if module_id not in rl_module or Columns.LOSS_MASK not in columns:
                raise InputError(
                    "AdvantageConnector needs the finished train batch; put it last in the learner "
                    "pipeline, and AddOneTsToEpisodesAndTruncate first, as CriticLearner does"
                )
            module = rl_module[module_id].unwrapped()
            if not isinstance(module, CriticRLModule):
                continue
            module.set_discounts(self.gamma, self.lambda_)
            model, fragments = module.critic_model, Fragments.of_batch(module, columns)
            if (sent := _from_env_runners(columns, fragments)) is None:
                estimate = model.estimate(fragments.rollout(self.gamma))
            else:
                estimate = unpack(sent, model.critics.network.members)
            for name in (Postprocessing.ADVANTAGES, Postprocessing.VALUE_TARGETS):
                columns[name] = torch.zeros_like(columns[Columns.REWARDS], dtype=torch.float32)
            write_estimate(module, columns, estimate)
            self.latest[module_id] = Estimated(fragments, estimate, columns)
            if isinstance(module.wrapped, ValueFunctionAPI):
                # Stock GAE makes this call, and some modules prepare their train batch in it, as
                # RLlib's own for action masks does.
                with torch.no_grad():
                    module.wrapped.compute_values(columns)
        return batch


def write_estimate(
    module: CriticRLModule,
    batch: dict[str, Any],
    estimate: AdvantageEstimate,
    steps: slice = slice(None),
) -> None:
    """Overwrite the batch's advantages and value targets, in place, with those `steps`."""
    model, mask = module.critic_model, batch[Columns.LOSS_MASK]
    columns = {
        Postprocessing.ADVANTAGES: scaled_advantages(
            estimate, model.returns.scale, module.settings.normalize_advantages
        ),
        Postprocessing.VALUE_TARGETS: model.critics.long_horizon(estimate.targets)[0].flatten(),
    }
    for name, column in columns.items():
        batch[name][mask] = column[steps].to(mask.device)


def _from_env_runners(batch: dict[str, Any], fragments: Fragments) -> Tensor | None:
    """Their packed estimate, if every step has one, and for the reward that it has now."""
    column, mask = batch.pop(ESTIMATE, None), batch[Columns.LOSS_MASK]
    if column is None or column.shape[:-1] != mask.shape:
        return None
    column = column[mask].cpu()
    return column[:, 1:] if column[:, 0].equal(fragments.rewards[fragments.is_step]) else None
