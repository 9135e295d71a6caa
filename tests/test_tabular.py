"""The envs with exact values: as Gymnasium envs, and their values against simulation."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode
from helpers import ugtc

from rllib_ugtc.envs.tabular.mdp import grid, mdp_of, random_mdp

NAMES = ["IndoorEscape-v0", "SlipperyGrid-v0", "SparseGrid-v0", "RandomMDP-v0"]
NORTH, EAST, SOUTH, WEST = range(4)


def model(name, **arguments):
    return mdp_of(gym.make(name, **arguments).unwrapped)


def random_policy(mdp, seed=0):
    states, actions, _ = mdp.transitions.shape
    return np.random.default_rng(seed).dirichlet(np.ones(actions), states)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", NAMES)
def test_gymnasiums_checker_accepts_it(name):
    env = gym.make(name, render_mode="rgb_array")
    check_env(env.unwrapped)
    assert env.spec.max_episode_steps == 200


@pytest.mark.parametrize("name", NAMES)
def test_a_batch_of_one_plays_as_the_single_env_does(name):
    single, batch = gym.make(name), gym.make_vec(name, 1)
    assert np.array_equal(single.reset(seed=3)[0], batch.reset(seed=3)[0][0])
    for action in np.random.default_rng(0).integers(4, size=200):
        *one, _ = single.step(action)
        *many, _ = batch.step(np.array([action]))
        assert all(np.array_equal(a, b[0]) for a, b in zip(one, many, strict=True))
        assert batch.observation_space.contains(many[0])
        if one[2]:
            break
    assert one[2] or one[3]


def test_escape_has_walls_a_far_corner_and_noisy_steps_of_minus_one():
    envs = gym.make_vec("IndoorEscape-v0", 500)
    assert (envs.reset(seed=0)[0] == -1).all()
    route, rewards = [SOUTH, WEST] + [NORTH] * 11 + [EAST] * 9, []
    for step, action in enumerate(route, start=1):
        seen, reward, terminated, truncated, _ = envs.step(np.full(500, action))
        rewards.append(reward)
        assert (terminated == (step == len(route))).all() and not truncated.any()
        if step in (2, 13, 22):
            assert (seen == {2: (-1, -1), 13: (-1, 1), 22: (1, 1)}[step]).all()
    assert np.mean(rewards) == pytest.approx(-1, abs=0.005)
    assert np.var(rewards) == pytest.approx(0.01, rel=0.05)


def test_a_batch_resets_on_the_step_after_an_end_or_only_when_asked():
    automatic = gym.make_vec("IndoorEscape-v0", 2, side=2, max_episode_steps=3)
    manual = gym.make_vec("IndoorEscape-v0", 2, side=2, autoreset_mode=AutoresetMode.DISABLED)
    for envs in (automatic, manual):
        envs.reset(seed=0)
        envs.step(np.array([NORTH, NORTH]))
        assert envs.step(np.array([EAST, NORTH]))[2].tolist() == [True, False]
    seen, rewards, terminated, truncated, _ = automatic.step(np.array([EAST, NORTH]))
    assert seen.tolist() == [[-1, -1], [-1, 1]] and rewards[0] == 0
    assert not terminated.any() and truncated.tolist() == [False, True]
    seen, _ = manual.reset(options={"reset_mask": np.array([True, False])})
    assert seen.tolist() == [[-1, -1], [-1, 1]]


def test_pictures_show_the_agent_and_the_goal_with_north_up():
    text = gym.make("IndoorEscape-v0", side=3, render_mode="ansi")
    image = gym.make("IndoorEscape-v0", side=3, render_mode="rgb_array")
    for env in (text, image):
        env.reset(seed=0)
        env.step(EAST)
    assert text.render() == ". . G\n. . .\n. A ."
    frame = image.render()
    cell = len(frame) // 3
    centres = frame[cell // 2 :: cell, cell // 2 :: cell]
    assert frame.dtype == np.uint8
    assert np.argwhere((centres != centres[0, 0]).any(2)).tolist() == [[0, 2], [2, 1]]
    batch = gym.make_vec("RandomMDP-v0", 3, render_mode="ansi")
    states, _ = batch.reset(seed=0)
    assert [picture.split().index("A") for picture in batch.render()] == states.tolist()


@pytest.mark.parametrize("name", NAMES)
def test_exact_values_match_simulation(name):
    count, gamma, random = 6000, 0.8, np.random.default_rng(1)
    arguments = {"states": 8} if name == "RandomMDP-v0" else {"side": 3}
    envs = gym.make_vec(name, count, autoreset_mode=AutoresetMode.DISABLED, **arguments)
    mdp, policy = envs.mdp, random_policy(envs.mdp)
    envs.reset(seed=0)
    envs.state[:] = starts = np.arange(count) % 8
    returns, weights = np.zeros(count), np.ones(count)
    for _ in range(45):
        actions = (random.random((count, 1)) > policy.cumsum(1)[envs.state, :-1]).sum(1)
        _, rewards, terminated, _, _ = envs.step(actions)
        returns += weights * rewards
        weights *= gamma * ~terminated
    returns = returns.reshape(-1, 8)
    errors = returns.std(0) / np.sqrt(len(returns))
    for other, agrees in ((policy, True), (random_policy(mdp, 1), False)):
        misses = np.abs(returns.mean(0) - mdp.values(other, gamma)[starts[:8]]) / errors
        assert (misses.max() < 3.5) == agrees


@pytest.mark.parametrize("gamma", [0.9, 0.99])
def test_escapes_optimum_has_a_closed_form(gamma):
    mdp, (y, x) = model("IndoorEscape-v0"), np.divmod(np.arange(100), 10)
    best = mdp.optimal_policy(gamma)
    distance = 18 - x - y
    np.testing.assert_allclose(mdp.values(best, gamma), -(1 - gamma**distance) / (1 - gamma))
    useful = np.stack([y < 9, x < 9, x < 0, x < 0], 1)[:-1]
    np.testing.assert_allclose(best[:-1], useful / useful.sum(1, keepdims=True))


@pytest.mark.parametrize("name", [*NAMES[1:], "FrozenLake-v1"])
def test_the_optimal_policy_reaches_what_value_iteration_does(name):
    mdp = model(name)
    values = np.zeros(len(mdp.start))
    for _ in range(250):
        ahead = np.einsum("sat,sat->sa", mdp.transitions, mdp.rewards + 0.9 * values)
        values = ahead.max(1) * ~mdp.terminal
    np.testing.assert_allclose(mdp.values(mdp.optimal_policy(0.9), 0.9), values, atol=1e-8)


@pytest.mark.parametrize("name", ["FrozenLake-v1", "CliffWalking-v1"])
def test_a_toy_text_table_gives_the_values_of_its_own_backups(name):
    table, mdp = gym.make(name).unwrapped.P, model(name)
    policy, live = random_policy(mdp), np.flatnonzero(mdp.reachable() & ~mdp.terminal)
    values = mdp.values(policy, 0.9)
    for state in live:
        backup = sum(
            policy[state, action] * probability * (reward + 0.9 * values[landing] * (not ends))
            for action, outcomes in table[state].items()
            for probability, landing, reward, ends in outcomes
        )
        assert values[state] == pytest.approx(backup)
    assert len(live) == {"FrozenLake-v1": 11, "CliffWalking-v1": 37}[name]


def test_frozen_lakes_optimum_is_the_known_one():
    mdp = model("FrozenLake-v1")
    assert np.flatnonzero(mdp.terminal).tolist() == [5, 7, 11, 12, 15]
    assert mdp.values(mdp.optimal_policy(0.99), 0.99)[0] == pytest.approx(0.542, abs=1e-3)
    assert model("CartPole-v1") is None


@pytest.mark.parametrize("build", [grid, random_mdp])
def test_reward_scale_scales_values_and_noise(build):
    plain, scaled = build(), build(reward_scale=100)
    policy = random_policy(plain)
    np.testing.assert_allclose(scaled.values(policy, 0.9), 100 * plain.values(policy, 0.9))
    np.testing.assert_allclose(plain.transitions.sum(2), 1)
    assert scaled.reward_std == pytest.approx(100 * plain.reward_std)


def test_a_random_mdp_follows_its_layout_alone():
    assert np.array_equal(random_mdp().transitions, random_mdp().transitions)
    assert not np.array_equal(random_mdp().transitions, random_mdp(layout=1).transitions)
    assert ((random_mdp(branching=3).transitions > 0).sum(2) == 3).all()


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("IndoorEscape-v0", "side", 1),
        ("SlipperyGrid-v0", "slip", 20),
        ("RandomMDP-v0", "states", 3),
        ("IndoorEscape-v0", "sides", 3),
    ],
)
def test_an_impossible_mdp_is_refused_by_name(name, key, value, tmp_path):
    flags = ["--steps", 1, "--out", tmp_path / "run", "--set", f"env_config={{{key}: {value}}}"]
    outcome = ugtc("train", "a2c", name, *flags)
    assert outcome.status == 2 and key in outcome.err
