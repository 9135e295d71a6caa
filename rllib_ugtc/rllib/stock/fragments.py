"""One policy's episode fragments, end to end, between RLlib's layout and a `Rollout`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from ray.rllib.core import Columns
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from torch import Tensor

from rllib_ugtc.core.advantages.estimators import AdvantageEstimate, Transitions, discounted_sums
from rllib_ugtc.core.data.rollout import Rollout
from rllib_ugtc.rllib.stock.module import CriticRLModule


class Fragments(NamedTuple):
    """Each fragment has a row for each step, and then one for its last observation."""

    observations: Tensor  # [rows, features]
    rewards: Tensor  # [rows]
    terminated: Tensor  # [rows]
    is_step: Tensor  # [rows]

    @classmethod
    def of_episodes(
        cls, module: CriticRLModule, episodes: Sequence[SingleAgentEpisode]
    ) -> Fragments:
        observations = np.concatenate([module.codec.encode(e.get_observations()) for e in episodes])
        rewards = np.concatenate([r for e in episodes for r in (e.get_rewards(), [0.0])])
        last = np.cumsum([len(episode) + 1 for episode in episodes]) - 1
        terminated, is_step = np.zeros(len(rewards), bool), np.ones(len(rewards), bool)
        terminated[last - 1], is_step[last] = [e.is_terminated for e in episodes], False
        columns = observations, rewards.astype(np.float32), terminated, is_step
        return cls(*map(torch.from_numpy, columns))

    @classmethod
    def of_batch(cls, module: CriticRLModule, batch: dict[str, Any]) -> Fragments:
        """From a train batch, to which `AddOneTsToEpisodesAndTruncate` has added the last rows."""
        rewards, terminated, is_step = (
            batch[column].detach().flatten().cpu()
            for column in (Columns.REWARDS, Columns.TERMINATEDS, Columns.LOSS_MASK)
        )
        rows = is_step | is_step.roll(1)  # leaves out the padding of a recurrent module's batch
        observations = module.encode(batch[Columns.OBS], rows.numpy())
        return cls(observations, rewards[rows].float(), terminated[rows].bool(), is_step[rows])

    @classmethod
    def join(cls, parts: Sequence[Fragments]) -> Fragments:
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def rollout(self, gamma: float) -> Rollout:
        """As if one env had played them in turn: [T, 1]. Unfinished ones count as truncated."""
        is_step = self.is_step
        rewards, terminated = self.rewards[is_step, None], self.terminated[is_step, None]
        ends = ~is_step.roll(-1)[is_step, None]
        # Summing backwards in time gives each step the discounted rewards before it.
        running_returns = discounted_sums(rewards.flip(0), ~ends.roll(1, 0).flip(0), gamma).flip(0)
        return Rollout(
            observations=torch.cat([self.observations[is_step], self.observations[-1:]])[:, None],
            actions=rewards.new_empty(len(rewards), 1, 0),  # state values do not read them
            steps=Transitions(rewards, terminated, ends & ~terminated),
            final_observations=self.observations[~is_step][~terminated[ends]],
            running_returns=running_returns,
        )


def pack(estimate: AdvantageEstimate) -> Tensor:
    """An estimate for [T, 1] as one column [T, numbers], which episodes and batches can carry."""
    rows = [estimate.advantages[None], estimate.values, estimate.targets]
    if estimate.gate is not None and estimate.disagreement is not None:
        rows += [estimate.gate[None], estimate.disagreement[None]]
    return torch.cat(rows)[..., 0].T


def unpack(column: Tensor, critics: int) -> AdvantageEstimate:
    rows = column.T.contiguous()[..., None]
    values, targets = rows[1 : 1 + 2 * critics].chunk(2)
    return AdvantageEstimate(rows[0], values, targets, *rows[1 + 2 * critics :])
