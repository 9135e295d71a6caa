"""A policy's true values: exact where the env has a model, and otherwise from fresh returns."""

import math
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import OrderEnforcing, TimeLimit

from rllib_ugtc.agent.agent import Agent
from rllib_ugtc.core import seeding
from rllib_ugtc.envs.bullet.tasks import BULLET_TASKS
from rllib_ugtc.envs.copies import open_copies
from rllib_ugtc.envs.isolation import Isolation
from rllib_ugtc.envs.quiet import quiet
from rllib_ugtc.envs.source import EnvSource
from rllib_ugtc.envs.state import members_of
from rllib_ugtc.envs.stepper import close_batch
from rllib_ugtc.envs.tabular.mdp import MDP, mdp_of
from rllib_ugtc.errors import InputError
from rllib_ugtc.sampling.evaluation import ENDLESS, time_limit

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
    with Isolation(0), closing(source.one()) as env:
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
    for together in (branches, 1):
        with closing(_Brancher(agent, source, branches, together)) as brancher:
            try:
                observations, returns = zip(*map(brancher.returns, seeds), strict=True)
                break
            except _UnrepeatableError:  # as when envs stepped together draw from one generator
                if brancher.count == 1:
                    raise
    errors = np.std(returns, axis=1, ddof=1) / math.sqrt(branches)
    return Truth(np.stack(observations), np.mean(returns, axis=1), errors)


def _copies(source: EnvSource, wanted: int, first: int) -> VectorEnv:
    """Each with a seed of its own, which a vector entry point need not honour."""
    if getattr(source.maker, "id", None) not in BULLET_TASKS:
        source = replace(source, vectorize=False)
    return open_copies(source, wanted, first)


class _UnrepeatableError(InputError):
    """The same seed and actions led to another state."""


class _Brancher:
    """Brings envs to one state by the same seed and actions, then lets them part.

    That needs no copying of an env's state, which simulators seldom allow. Where only one env can
    exist, it plays the branches one after another.
    """

    def __init__(self, agent: Agent, source: EnvSource, branches: int, together: int) -> None:
        self.agent, self.name, self.branches = agent, source.name, branches
        self.envs = self.scout = _copies(source, together, first=0)
        self.count = self.envs.num_envs
        if self.count > 1:
            with suppress(Exception):  # without room for one more, they all scout
                self.scout = _copies(source, 1, first=self.count)
        declared = time_limit(source, self.envs)
        self.limit = declared or agent.settings.evaluation_max_episode_steps or ENDLESS
        self.declared_limit = declared or math.inf
        gamma = min(max(agent.settings.gamma, TAIL), 1 - 1e-9)
        self.horizon = min(math.ceil(math.log(TAIL) / math.log(gamma)), MAX_HORIZON)

    def returns(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """A state of the episode with this seed, and returns from it."""
        generator = torch.Generator().manual_seed(seed)
        actions, visited = self._scout(seed, generator)
        depth = int(torch.randint(len(actions), (), generator=generator))
        # gSDE holds its noise for some steps, so the branches begin where a new one is drawn.
        depth -= depth % getattr(self.agent.model.distribution, "hold", 1)
        first = actions[depth].repeat(self.count, 0) if self.agent.settings.q else None
        returns = []
        for start in range(0, self.branches, self.count):
            with Isolation(seed, self.envs):
                observations = self._reset(self.envs, seed)
                for action in actions[:depth]:
                    observations = self._step(self.envs, action.repeat(self.count, 0))[0]
            if not np.allclose(observations, visited[depth], rtol=1e-4, atol=1e-5):
                raise _UnrepeatableError(
                    f"{self.name} does not repeat an episode from the same seed and actions, so "
                    "its values cannot be measured; let it draw only from self.np_random"
                )
            for index, env in enumerate(members_of(self.envs), start):
                env.unwrapped.np_random = np.random.default_rng([seed, index])
            with Isolation(seeding.seeds(seed, seeding.Stream.GLOBAL, start)[0], self.envs):
                returns.append(self._branch(observations, first, depth, generator))
        point = torch.from_numpy(visited[depth][None]), torch.from_numpy(actions[depth])
        return self.agent.model.points(*point)[0].numpy(), np.concatenate(returns)

    def close(self) -> None:
        with ExitStack() as both:
            both.callback(close_batch, self.envs)
            both.callback(close_batch, self.scout)

    def _scout(self, seed: int, generator: torch.Generator) -> tuple[list, list]:
        model, actions, visited = self.agent.model, [], []
        with Isolation(seed, self.scout):
            observations = self._reset(self.scout, seed)
            for noise in model.distribution.noise(self.limit, 1, generator):
                visited.append(observations[0])
                actions.append(model.act(torch.from_numpy(observations[:1]), noise).numpy())
                each = actions[-1].repeat(self.scout.num_envs, 0)
                observations, _, terminated, truncated = self._step(self.scout, each)
                if terminated.any() or truncated.any():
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
