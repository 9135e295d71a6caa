"""Finite Markov decision processes, with exact values for any policy."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from rllib_ugtc.errors import InputError

MAX_SIDE = 50  # the tables grow with the square of the number of states
MOVES = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])  # north, east, south, west


@dataclass
class MDP:
    transitions: np.ndarray  # [S, A, S]: probabilities of the next state
    rewards: np.ndarray  # [S, A, S]: means
    start: np.ndarray  # [S]: probabilities
    terminal: np.ndarray  # [S]: an episode ends on reaching such a state
    reward_std: float = 0.0
    features: np.ndarray | None = None  # [S, D]; without them a state is seen as its index
    side: int | None = None  # of a grid, whose state at (x, y) is y * side + x

    def observe(self, states: np.ndarray) -> np.ndarray:
        return states.copy() if self.features is None else self.features[states]

    def reachable(self) -> np.ndarray:
        """Which states some policy can come to, [S]."""
        links, found = self.transitions.any(1) & ~self.terminal[:, None], self.start > 0
        while (more := links[found].any(0) & ~found).any():
            found |= more
        return found

    def action_values(self, values: np.ndarray, gamma: float) -> np.ndarray:
        return (self.transitions * (self.rewards + gamma * values * ~self.terminal)).sum(2)

    def values(self, policy: np.ndarray, gamma: float) -> np.ndarray:
        """V of a policy [S, A], with no time limit: the solution of V = r + gamma P V."""
        live = ~self.terminal
        flow = np.einsum("sa,sat->st", policy, self.transitions) * live * live[:, None]
        reward = (policy * self.action_values(np.zeros(len(live)), gamma)).sum(1) * live
        return np.linalg.solve(np.eye(len(live)) - gamma * flow, reward)

    def optimal_policy(self, gamma: float) -> np.ndarray:
        """Uniform over each state's optimal actions, by policy iteration."""
        best = np.ones(self.transitions.shape[:2], bool)
        for _ in range(1000):
            policy = best / best.sum(1, keepdims=True)
            worth = self.action_values(self.values(policy, gamma), gamma)
            better = worth >= worth.max(1, keepdims=True) - 1e-9 * np.abs(worth).max()
            if (better == best).all():
                break
            best = better
        return policy


def _check(name: str, value: Any, low: float, high: float) -> None:
    if not (isinstance(value, Real) and low <= float(value) <= high):
        raise InputError(f"env_config's {name}={value!r} must be a number from {low} to {high}")


def grid(
    side: int = 10,
    slip: float = 0.0,
    step_reward: float = -1.0,
    goal_reward: float = 0.0,
    reward_std: float = 0.1,
    one_hot: bool = False,
    reward_scale: float = 1.0,
) -> MDP:
    """From bottom left to top right. With probability `slip` a random move replaces the chosen
    one. A move into a wall stays in place."""
    _check("side", side, 2, MAX_SIDE)
    _check("slip", slip, 0, 1)
    _check("reward_std", reward_std, 0, np.inf)
    states = np.arange(side * side)
    places = np.stack([states % side, states // side], 1)
    landings = np.clip(places[:, None] + MOVES, 0, side - 1) @ (1, side)
    certain = np.eye(len(states))[landings]
    terminal = states == states[-1]
    return MDP(
        transitions=(1 - slip) * certain + slip * certain.mean(1, keepdims=True),
        rewards=np.broadcast_to(
            reward_scale * (step_reward + goal_reward * terminal), certain.shape
        ),
        start=(states == 0) * 1.0,
        terminal=terminal,
        reward_std=abs(reward_scale) * reward_std,
        features=None if one_hot else (2 * places / (side - 1) - 1).astype(np.float32),
        side=side,
    )


def random_mdp(
    states: int = 30,
    actions: int = 4,
    branching: int = 5,
    reward_std: float = 0.5,
    layout: int = 0,
    reward_scale: float = 1.0,
) -> MDP:
    """Each action leads to one of `branching` states, and nothing ends an episode but time."""
    _check("branching", branching, 1, MAX_SIDE**2)
    _check("states", states, branching, MAX_SIDE**2)
    _check("actions", actions, 1, 64)
    _check("reward_std", reward_std, 0, np.inf)
    random = np.random.default_rng(layout)
    transitions = np.zeros((states, actions, states))
    for row in transitions.reshape(-1, states):
        row[random.choice(states, branching, replace=False)] = random.dirichlet(np.ones(branching))
    rewards = reward_scale * random.normal(size=(states, actions, 1))
    return MDP(
        transitions=transitions,
        rewards=np.broadcast_to(rewards, transitions.shape),
        start=np.full(states, 1 / states),
        terminal=np.zeros(states, bool),
        reward_std=abs(reward_scale) * reward_std,
    )


def mdp_of(env: Any) -> MDP | None:
    """The model behind an unwrapped env: our own, or the table of Gymnasium's toy-text envs."""
    if isinstance(getattr(env, "mdp", None), MDP):
        return env.mdp
    if not (isinstance(getattr(env, "P", None), dict) and hasattr(env, "initial_state_distrib")):
        return None
    if getattr(env, "fickle_passenger", False):  # a rule of Taxi that its table leaves out
        return None
    shape = len(env.P), len(env.P[0]), len(env.P)
    transitions, payoffs, terminal = np.zeros(shape), np.zeros(shape), np.zeros(shape[0], bool)
    for state, action in np.ndindex(shape[:2]):
        for probability, landing, reward, ends in env.P[state][action]:
            transitions[state, action, landing] += probability
            payoffs[state, action, landing] += probability * reward
            terminal[landing] |= ends
    rewards = np.divide(payoffs, transitions, out=np.zeros(shape), where=transitions > 0)
    return MDP(transitions, rewards, env.initial_state_distrib, terminal)
