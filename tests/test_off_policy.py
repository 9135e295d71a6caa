"""The off-policy methods, as a user meets them."""

import contextlib
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import running, same, ugtc, weights
from scipy.stats import kstest
from toy_envs import AnySpaces, Constant, Follow, box, unit_box

from rllib_ugtc import InputError, UGTCConfig, load_agent
from rllib_ugtc.settings.method import METHODS

OFF_POLICY = [name for name, method in METHODS.items() if "off_policy" in method.traits]
SMALL = {
    "num_envs_per_env_runner": 2,
    "rollout_fragment_length": 8,
    "num_steps_sampled_before_learning_starts": 16,
    "updates_per_step": 1,
    "minibatch_size": 32,
    "replay_capacity": 4096,
    "fcnet_hiddens": [16, 16],
    "lr": 3e-3,
}


def build(method, env=Follow, **settings):
    config = UGTCConfig(method, preset=False).environment(env)
    return config.update_from_dict(SMALL | settings).build_algo()


@contextlib.contextmanager
def learning(iterations, method, env=Follow, **settings):
    with running(build(method, env, **settings)) as algorithm:
        for _ in range(iterations):
            algorithm.train()
        yield algorithm


def trainer_of(algorithm):
    return algorithm.learner_group._learner.trainer


class Lopsided(Follow):
    """Pays best for actions (4, -2), within [0, 5] and [-3, -1]. Records every one it is given."""

    action_space = box([0, -3], [5, -1])
    taken: ClassVar[list] = []

    def step(self, action):
        assert self.action_space.contains(action)
        self.taken.append(action.copy())
        self.time += 1
        return self.draw(), -float(np.abs(action - (4, -2)).sum()), self.time >= 5, False, {}


class Endless(Constant):
    action_space = unit_box(1)


class Linear(Follow):
    """Pays x + a, with noise, for a in [2, 10]; the next x has nothing to do with either."""

    def step(self, action):
        reward = float(self.x[0] + action[0] + self.np_random.normal())
        return self.draw(), reward, False, False, {}


@pytest.mark.parametrize("method", OFF_POLICY)
def test_every_method_learns_saves_and_loads(method, tmp_path):
    x = np.linspace(-1, 1, 5, dtype=np.float32)[:, None]
    with learning(1, method) as first, learning(0, method, seed=1) as second:
        before = weights(first)
        figures = [first.train()["learners"]["default_policy"] for _ in range(2)][-1]
        after = weights(first)
        first.save_to_path(tmp_path)
        second.restore_from_path(tmp_path)
        assert same(weights(second), after)
        ours, theirs = trainer_of(first), trainer_of(second)
        torch.testing.assert_close(theirs.state_dict(), ours.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(theirs.replay.state(), ours.replay.state(), rtol=0, atol=0)
        assert np.array_equal(load_agent(tmp_path).act(x), first.agent().act(x))
        assert np.isfinite(second.train()["learners"]["default_policy"]["qf_loss"])
    assert np.isfinite(list(figures.values())).all()
    assert ("gate_mean" in figures) == ("ugtc" in method)
    assert ("chain_step_size" in figures) == ("lt" in method)
    assert ("alpha" in figures) == ("sac" in method)
    networks = [name for name in after if ".weights." in name]
    assert networks and not any(np.array_equal(before[name], after[name]) for name in networks)


@pytest.mark.parametrize(
    ("envs", "length", "ratio", "warm_up"),
    [(1, 1, 1, 5), (1, 16, 1, 20), (8, 2, 1, 20), (24, 1, 1, 0), (3, 1, 0.25, 7), (2, 4, 2.5, 8)],
)
def test_updates_follow_env_steps_however_many_envs_there_are(envs, length, ratio, warm_up):
    settings = {"num_envs_per_env_runner": envs, "rollout_fragment_length": length}
    settings |= {"updates_per_step": ratio, "num_steps_sampled_before_learning_starts": warm_up}
    with learning(48 // (envs * length), "td3", policy_delay=3, **settings) as algorithm:
        trainer = trainer_of(algorithm)
    updates = int((48 - warm_up) * ratio)
    assert (trainer.q_updater.steps, trainer.actor_optimizer.steps) == (updates, updates // 3)


@pytest.mark.parametrize("method", ["sac", "td3"])
def test_lopsided_bounds_hold_in_warm_up_training_evaluation_and_after_loading(method, tmp_path):
    taken = Lopsided.taken
    taken.clear()
    settings = {"num_steps_sampled_before_learning_starts": 320, "gamma": 0.0, "lr": 0.01}
    settings |= {"initial_alpha": 0.02} if method == "sac" else {}
    with learning(20, method, Lopsided, **settings) as algorithm:
        shares = (np.array(taken[-320:]) - (0, -3)) / (5, 2)
        assert min(kstest(column, "uniform").pvalue for column in shares.T) > 0.01
        stored = trainer_of(algorithm).replay.state()["rows"][..., 1:3].flatten(0, 1)
        np.testing.assert_allclose(stored, 2 * shares - 1, atol=1e-6)
        for _ in range(25):
            algorithm.train()
        assert kstest(np.array(taken[-100:])[:, 0] / 5, "uniform").pvalue < 0.01
        np.testing.assert_allclose(np.mean(taken[-100:], 0), (4, -2), atol=0.3)
        assert algorithm.evaluate()["env_runners"]["episode_return_mean"] > -2
        np.testing.assert_allclose(taken[-1], (4, -2), atol=0.3)
        algorithm.save_to_path(tmp_path)
    agent, x = load_agent(tmp_path), np.zeros((200, 1), np.float32)
    np.testing.assert_allclose(agent.act(x[0]), (4, -2), atol=0.3)
    explored = agent.act(x, explore=True, generator=torch.Generator().manual_seed(0))
    assert all(map(Lopsided.action_space.contains, explored)) and explored.std(0).min() > 0.01


@pytest.mark.parametrize("method", ["ddpg", "ugtc-lt-td3"])
@pytest.mark.parametrize(("ending", "value"), [("truncated", 2), ("terminated", 1), ("both", 1)])
def test_a_time_limit_bootstraps_and_a_terminal_state_does_not(method, ending, value):
    settings = {"env_config": {"length": 1, "ending": ending}, "gamma": 0.5, "tau": 0.2, "lr": 0.01}
    settings |= {"critic_lr": 0.003, "inner_steps": 4} if "lt" in method else {}
    with learning(20, method, Endless, **settings) as algorithm:
        agent = algorithm.agent()
    assert agent.value(np.zeros(1, np.float32)) == pytest.approx(value, abs=0.15)
    if critics := agent.model.critics:
        values = agent.model.returns.restore(critics(torch.zeros(1, 1)))
        np.testing.assert_allclose(values, value, atol=0.4)


@pytest.mark.parametrize(
    ("method", "normalized"),
    [("sac", True), ("ugtc-td3", True), ("ugtc-lt-sac", True), ("sac", False)],
)
def test_the_rewards_scale_does_not_matter(method, normalized):
    x, found = np.linspace(-1, 1, 5, dtype=np.float32)[:, None], []
    for scale in (1 / 128, 128):
        settings = {"env_config": {"scale": scale}, "normalize_returns": normalized}
        with learning(4, method, **settings) as algorithm:
            agent = algorithm.agent()
        found.append([agent.act(x)[:, 0], agent.value(x) / scale])
    assert np.allclose(*found, rtol=1e-4) == normalized


@pytest.mark.parametrize("method", ["ugtc-sac", "lt-td3"])
def test_large_rewards_that_begin_late_are_learned(method):
    settings = {"env_config": {"silent_steps": 16, "scale": 1e3}, "gamma": 0.0, "lr": 0.01}
    settings |= {"critic_lr": 0.01} if "lt" in method else {"initial_alpha": 0.05}
    with learning(40, method, num_steps_sampled_before_learning_starts=0, **settings) as algorithm:
        x = np.array([[-0.8], [0.8]], np.float32)
        np.testing.assert_allclose(algorithm.agent().act(x), Follow.best(x), atol=1)


def test_a_replay_of_another_number_of_envs_is_refused(tmp_path):
    with learning(3, "td3", num_envs_per_env_runner=1) as first:
        first.save_to_path(tmp_path)
    with learning(0, "td3") as second, pytest.raises(InputError, match="number of envs is 1"):
        second.restore_from_path(tmp_path)


@pytest.mark.parametrize(
    ("method", "settings", "mend"),
    [
        ("ugtc-sac", {"actions": spaces.Discrete(2)}, "discrete; use ugtc-ppo"),
        ("td3", {"actions": spaces.MultiDiscrete([2, 2])}, "discrete; use ppo"),
        ("lt-ddpg", {"actions": box([-np.inf], [np.inf])}, "unbounded; use lt-ppo, or bound"),
        ("sac", {"actions": box([0, 0], [1, np.inf])}, "unbounded"),
        (
            "sac",
            {"replay_capacity": 10**13, "steps": 10**13},
            r"replay_capacity=.*GiB.*lower it to [\d,]+",
        ),
        ("sac", {"replay_capacity": 1}, "replay_capacity=1 .*raise it"),
        ("sac", {"minibatch_size": None}, "minibatch_size=None is the replay batch"),
        ("lt-sac", {"q_subset": 3}, "num_q_networks=2 .*raise it to 3"),
        ("lt-ddpg", {"optimism": 1}, "num_q_networks=1 .*raise it to 2"),
        ("sac", {"optimism": 1}, "optimism belongs to"),
        ("sac", {"policy_delay": 2}, "policy_delay belongs to"),
    ],
)
def test_what_cannot_work_is_refused_at_once_with_the_mend(method, settings, mend):
    settings = dict(settings)
    env_config = {"actions": settings.pop("actions", unit_box(1))}
    with pytest.raises(InputError, match=mend):
        build(method, AnySpaces, env_config=env_config, **settings)


def test_the_command_refuses_discrete_actions_before_it_makes_a_folder(tmp_path):
    outcome = ugtc("train", "sac", "CartPole-v1", "--out", tmp_path / "run")
    assert outcome.status == 2 and "use ppo" in outcome.err
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def sampled_q(tmp_path_factory):
    """A fixed actor that explores widely about the middle action, 6."""
    settings = {"num_envs_per_env_runner": 16, "updates_per_step": 0.25, "minibatch_size": 64}
    settings |= {"gamma": 0.5, "lr": 0.0, "tau": 0.1, "exploration_noise": 0.4}
    settings |= {"critic_lr": 5e-3, "inner_steps": 1, "pseudo_population": 10_000}
    path = tmp_path_factory.mktemp("q")
    with learning(150, "lt-td3", lambda _: gym.wrappers.TimeLimit(Linear(), 20), **settings) as run:
        run.save_to_path(path)
    return load_agent(path)


def known_q(agent):
    """Observations and actions as the policy meets them, and their values."""
    random = np.random.default_rng(0)
    x, actions = random.uniform(-1, 1, (400, 1)), random.normal(6, 1.6, (400, 1)).clip(2, 10)
    return x, actions, (x + actions)[:, 0] + agent.act(x).mean()


def test_q_intervals_cover_a_known_q(sampled_q):
    x, actions, truth = known_q(sampled_q)
    _, low, high = sampled_q.q_interval(x, actions)
    assert np.mean((low <= truth) & (truth <= high)) >= 0.9 and np.mean(high - low) < truth.std()
    assert np.mean((low <= truth + 1.0) & (truth + 1.0 <= high)) < 0.5


def test_a_q_intervals_centre_is_about_as_near_the_truth_as_the_pools_mean(sampled_q):
    x, actions, truth = known_q(sampled_q)
    points = torch.tensor(np.hstack([x, (actions - 6) / 4]), dtype=torch.float32)
    pooled = sampled_q.beliefs.pool.values(points).mean(0).numpy()
    centre, _, _ = sampled_q.q_interval(x, actions)
    assert np.linalg.norm(centre - truth) < 1.6 * np.linalg.norm(pooled - truth)


def test_sacs_q_intervals_count_no_entropy_when_episodes_are_cut_short():
    settings = {"env_config": {"length": 2}, "gamma": 0.5, "lr": 0.0, "initial_alpha": 1.0}
    settings |= {"critic_lr": 0.01, "tau": 0.2, "num_envs_per_env_runner": 8}
    with learning(160, "lt-sac", Endless, updates_per_step=0.25, **settings) as algorithm:
        agent, x = algorithm.agent(), np.zeros(1, np.float32)
    assert agent.value(x) > 2.4  # a reward of 1 for ever is worth 2, and the rest is entropy
    _, low, high = agent.q_interval(x, [0.0])
    assert low - 0.02 < 2 < high + 0.02


def test_q_interval_takes_one_pair_or_many(sampled_q):
    x, actions = np.array([[-0.5], [0.5]], np.float32), np.array([[3.0], [9.0]])
    many, one = sampled_q.q_interval(x, actions), sampled_q.q_interval(x[1], actions[1])
    assert all(isinstance(number, float) for number in one) and one[1] < one[0] < one[2]
    np.testing.assert_allclose(one, [part[1] for part in many], rtol=1e-4)


@pytest.mark.parametrize("action", [[3.0, 4.0], [np.nan], []])
def test_q_interval_refuses_a_wrong_action(sampled_q, action):
    with pytest.raises(ValueError, match=r"one finite action of shape \(1,\)"):
        sampled_q.q_interval(np.zeros(1, np.float32), action)


def test_each_kind_of_agent_says_which_interval_it_has(sampled_q):
    x = np.zeros(1, np.float32)
    likeliest = sampled_q.q_interval(x, sampled_q.act(x))
    assert sampled_q.value_interval(x) == pytest.approx(likeliest, rel=1e-3)
    with learning(1, "ugtc-sac") as plain, pytest.raises(InputError, match="with ugtc-lt-sac"):
        plain.agent().q_interval(x, [3.0])
