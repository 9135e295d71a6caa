"""A policy's true values: exact where the env has a model, and otherwise from fresh returns."""

import math
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.wrappers import OrderEnforcing, TimeLimit

from rllib_ugtc.agent.agent import Agent
from rllib_ugtc.core import seeding
from rllib_ugtc.envs.batches import EnvList
from rllib_ugtc.envs.bullet.tasks import BULLET_TASKS
from rllib_ugtc.envs.quiet import quiet
from rllib_ugtc.envs.source import EnvSource
from rllib_ugtc.envs.tabular.mdp import MDP, mdp_of
from rllib_ugtc.errors import InputError

STATES = 64
BRANCHES = 16
TAIL = 0.01  # a return stops where the rest has this weight, and the critic stands for that rest
MAX_HORIZON = 5000


@dataclass
class Truth:
    points: np.ndarray  # [states, features]: observations, and off-policy an action after each
    values: np.ndarray
    errors: np.ndarray  # the standard errors of `values`
    mdp: MDP | None = None
    optimal_values: np.ndarray | None = None
    kl: float | None = None  # KL(optimal || policy), as a mean over the states


def true_values(agent: Agent, source: EnvSource) -> Truth:
    with seeding.borrowed_globals(0), closing(source.one()) as env:
        mdp = _model(env)
    if mdp is None or agent.settings.gamma == 1:
        return sampled_values(agent, source)
    gamma, live = agent.settings.gamma, mdp.reachable() & ~mdp.terminal
    observations, policy = tabulate(agent, mdp)
    best = mdp.optimal_policy(gamma)
    kl = (best * np.log(best.clip(1e-300) / policy.clip(1e-300))).sum(1)[live].mean()
    values, optimal = mdp.values(policy, gamma)[live], mdp.values(best, gamma)[live]
    return Truth(observations[live], values, np.zeros_like(values), mdp, optimal, float(kl))


def tabulate(agent: Agent, mdp: MDP) -> tuple[np.ndarray, np.ndarray]:
    """Every state's observation, and the policy's probabilities there, [S, A]."""
    observations = agent.observation_codec.encode(mdp.observe(np.arange(len(mdp.start))))
    logits, _ = agent.model.policy(agent.model.inputs(torch.from_numpy(observations)))
    return observations, logits.double().softmax(0).T.numpy()


def _model(env: gym.Env) -> MDP | None:
    while isinstance(env, TimeLimit | OrderEnforcing):
        env = env.env
    return None if isinstance(env, gym.Wrapper) else mdp_of(env)  # a wrapper may change anything


def sampled_values(
    agent: Agent, source: EnvSource, states: int = STATES, branches: int = BRANCHES
) -> Truth:
    """Means of `branches` returns from each of `states` states that the policy visits."""
    seeds = seeding.seeds(agent.settings.seed, seeding.Stream.CALIBRATION, count=states)
    brancher = _Brancher(agent, source, branches)
    with closing(brancher.envs), closing(brancher.scout), torch.inference_mode():
        observations, returns = zip(*map(brancher.returns, seeds), strict=True)
    errors = np.std(returns, axis=1, ddof=1) / math.sqrt(branches)
    return Truth(np.stack(observations), np.mean(returns, axis=1), errors)


class _Brancher:
    """Brings several envs to one state by the same seed and actions, then lets them part.

    That needs no copying of envs, which simulators seldom allow.
    """

    def __init__(self, agent: Agent, source: EnvSource, count: int) -> None:
        self.agent, self.name, self.count = agent, source.name, count
        self.limit = source.time_limit or agent.settings.evaluation_max_episode_steps
        self.declared_limit = source.time_limit or math.inf
        batched = getattr(source.maker, "id", None) in BULLET_TASKS
        self.envs, self.scout = (
            source.batch(n) if batched else EnvList([source.one(index=i) for i in range(n)])
            for n in (count, 1)
        )
        gamma = min(max(agent.settings.gamma, TAIL), 1 - 1e-9)
        self.horizon = min(math.ceil(math.log(TAIL) / math.log(gamma)), MAX_HORIZON)

    def returns(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """A state of the episode with this seed, and returns from it."""
        generator = torch.Generator().manual_seed(seed)
        with seeding.borrowed_globals(seed):
            actions, visited = self._scout(seed, generator)
            depth = int(torch.randint(len(actions), (), generator=generator))
            # gSDE holds its noise for some steps, so the branches begin where a new one is drawn.
            depth -= depth % getattr(self.agent.model.distribution, "hold", 1)
            observations = self._reset(self.envs, seed)
            for action in actions[:depth]:
                observations = self._step(self.envs, action.repeat(self.count, 0))[0]
            if not np.allclose(observations, visited[depth], rtol=1e-4, atol=1e-5):
                raise InputError(
                    f"{self.name} does not repeat an episode from the same seed and actions, so "
                    "its values cannot be measured; let it draw only from self.np_random"
                )
            for index, env in enumerate(getattr(self.envs, "envs", [])):
                env.unwrapped.np_random = np.random.default_rng([seed, index])
            point = torch.from_numpy(visited[depth][None]), torch.from_numpy(actions[depth])
            first = actions[depth].repeat(self.count, 0) if self.agent.settings.q else None
            returns = self._branch(observations, first, depth, generator)
            return self.agent.model.points(*point)[0].numpy(), returns

    def _scout(self, seed: int, generator: torch.Generator) -> tuple[list, list]:
        model, observations = self.agent.model, self._reset(self.scout, seed)
        actions, visited = [], []
        for noise in model.distribution.noise(self.limit, 1, generator):
            visited.append(observations[0])
            actions.append(model.act(torch.from_numpy(observations), noise).numpy())
            observations, _, terminated, truncated = self._step(self.scout, actions[-1])
            if terminated[0] or truncated[0]:
                break
        return actions, visited

    def _branch(
        self,
        observations: np.ndarray,
        first: np.ndarray | None,
        depth: int,
        generator: torch.Generator,
    ) -> Any:
        model, gamma = self.agent.model, self.agent.settings.gamma
        returns, weights = np.zeros(self.count), np.ones(self.count)
        noises = model.distribution.noise(self.horizon, self.count, generator)
        for step, noise in enumerate(noises, start=1):
            actions = model.act(torch.from_numpy(observations), noise).numpy()
            if step == 1 and first is not None:  # Q is the value of a given first action
                actions = first
            observations, rewards, terminated, truncated = self._step(self.envs, actions)
            returns += weights * rewards
            weights *= gamma * ~terminated
            # A value knows no time limit, so the envs are stepped past theirs.
            cut = (truncated & (depth + step < self.declared_limit)) | (step == self.horizon)
            if cut.any():
                rest = model.value(model.points(torch.from_numpy(observations)))
                returns += cut * weights * rest.numpy()
                weights *= ~cut
            if not weights.any():
                break
            if (ended := terminated | cut).any():
                raw, _ = self.envs.reset(options={"reset_mask": ended})
                observations = self.agent.observation_codec.encode(raw)
        return returns

    def _reset(self, envs: Any, seed: int) -> np.ndarray:
        with quiet():
            raw, _ = envs.reset(seed=[seed] * envs.num_envs)
        return self.agent.observation_codec.encode(raw)

    def _step(self, envs: Any, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        raw, *outcome, _ = envs.step(self.agent.action_codec.decode(actions))
        return self.agent.observation_codec.encode(raw), *outcome
