"""`ugtc calibrate`: its scores, its references, and what it leaves in the run folder."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import sets, trained, ugtc
from matplotlib.image import imread
from scipy.stats import entropy, norm
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_off_policy import Linear, learning
from toy_envs import Constant, GlobalDice

from rllib_ugtc import InputError, load_agent
from rllib_ugtc.agent.calibration.scores import score
from rllib_ugtc.agent.calibration.truth import Truth, sampled_values, tabulate, true_values
from rllib_ugtc.envs.tabular.mdp import mdp_of


def train(run, method, env, steps, **settings):
    flags = ["--steps", steps, "--out", run, "--no-preset"]
    outcome = ugtc("train", method, env, *flags, *sets(evaluation_duration=1, **settings))
    assert outcome.status == 0, outcome.err
    return run


@pytest.fixture(scope="module")
def escape(tmp_path_factory):
    run = tmp_path_factory.mktemp("calibration") / "escape"
    train(run, "lt-a2c", "IndoorEscape-v0", 1600, gamma=0.9, env_config={"side": 4})
    return run, ugtc("calibrate", run, "--json")


def test_scores_are_gneiting_and_rafterys():
    random = np.random.default_rng(0)
    means, values, deviations = random.normal(size=50), random.normal(size=50), random.random(50)
    result = score(means, deviations, Truth(np.zeros((50, 1)), values, np.zeros(50)))
    for row in result["levels"]:
        low, high = norm.interval(row["level"], means, deviations)
        outside = (low - values) * (values < low) + (values - high) * (values > high)
        assert row["coverage"] == np.mean((low <= values) & (values <= high))
        assert row["width"] == pytest.approx(np.mean(high - low))
        price = 2 / (1 - row["level"])
        assert row["interval_score"] == pytest.approx(np.mean(high - low + price * outside))
    assert result["level"] == 0.95 and result["mse"] == pytest.approx(
        np.mean((means - values) ** 2)
    )


def test_a_noisy_reference_is_allowed_for():
    random, count = np.random.default_rng(0), 20_000
    means, returns = random.normal(size=count), random.normal(scale=4, size=(count, 16))
    errors = returns.std(1, ddof=1) / 4

    def scored(deviation, errors):
        return score(means, np.full(count, deviation), Truth(means, returns.mean(1), errors))

    honest, naive = scored(1.0, errors), scored(1.0, 0 * errors)
    assert honest["coverage"] == pytest.approx(0.95, abs=0.01) and naive["coverage"] < 0.86
    assert honest["mse"] == pytest.approx(1, abs=0.06) and naive["mse"] > 1.8
    assert honest["width"] == naive["width"] == pytest.approx(3.92, abs=0.001)
    assert scored(0.3, errors)["coverage"] < 0.86


def test_exact_figures_are_those_of_the_agents_own_intervals(escape):
    run, outcome = escape
    assert outcome.status == 0, outcome.err
    result, agent = json.loads(outcome.out), load_agent(run)
    mdp = gym.make("IndoorEscape-v0", side=4).unwrapped.mdp
    _, policy = tabulate(agent, mdp)
    value, low, high = agent.value_interval(mdp.features[:-1])
    own, best = mdp.values(policy, 0.9)[:-1], mdp.optimal_policy(0.9)
    expected = {
        "coverage": np.mean((low <= own) & (own <= high)),
        "width": np.mean(high - low),
        "policy_mse": np.mean((value - own) ** 2),
        "mse": np.mean((value - mdp.values(best, 0.9)[:-1]) ** 2),
        "kl": entropy(best, policy, axis=1)[:-1].mean(),
        "states": 15,
    }
    assert {name: result[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert result["reference"] == "exact"
    assert json.loads((run / "calibration.json").read_text())["levels"] == result["levels"]


def test_the_tabulated_policy_is_the_one_that_acts(escape):
    agent, mdp = load_agent(escape[0]), gym.make("IndoorEscape-v0", side=4).unwrapped.mdp
    agent.model.actor.biases[-1].add_(torch.tensor([1.0, 0.0, -1.0, 0.5])[:, None])
    seen = np.repeat(mdp.features[5:6], 8000, 0)
    actions = agent.act(seen, explore=True, generator=torch.Generator().manual_seed(0))
    np.testing.assert_allclose(np.bincount(actions) / 8000, tabulate(agent, mdp)[1][5], atol=0.02)


def test_a_grid_gets_a_plot_and_maps(escape):
    run, outcome = escape
    pictures = json.loads(outcome.out)["pictures"]
    assert pictures == [str(run / "calibration.png"), str(run / "maps.png")]
    assert all(imread(picture)[..., :3].std() > 0.05 for picture in pictures)


def test_the_chains_diagnostics_reach_tensorboard(escape):
    events = EventAccumulator(str(escape[0])).Reload()
    names = "step_size", "importance_weight", "batch_noise_share", "effective_sample_size", "width"
    for name in names:
        figures = [event.value for event in events.Scalars(f"chain/{name}")]
        assert np.isfinite(figures).all() and figures[-1] > 0


def test_an_env_without_a_model_is_judged_by_fresh_returns(tmp_path, monkeypatch):
    monkeypatch.setattr(sampled_values, "__defaults__", (12, 4))  # states and branches
    run = train(tmp_path / "run", "lt-a2c", "toy_envs:ToyFollow-v0", 1600, gamma=0.0)
    outcome = ugtc("calibrate", run)
    assert outcome.status == 0, outcome.err
    result = json.loads((run / "calibration.json").read_text())
    assert result["reference"] == "monte_carlo" and result["reference_error"] > 0
    assert "kl" not in result and not (run / "maps.png").exists()
    assert "fresh returns" in outcome.out and f"{result['coverage']:.3f}" in outcome.out
    assert json.loads(ugtc("calibrate", run, "--json").out)["levels"] == result["levels"]


@pytest.mark.parametrize(
    ("method", "steps", "mend"), [("a2c", 640, "train with lt-a2c"), ("lt-a2c", 32, "for longer")]
)
def test_a_run_without_intervals_is_refused(method, steps, mend, tmp_path):
    run = train(tmp_path / "run", method, "CartPole-v1", steps)
    outcome = ugtc("calibrate", run, "--json")
    assert (outcome.status, outcome.out) == (2, "") and mend in outcome.err


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RandomMDP-v0", {"max_episode_steps": 4}),
        ("SlipperyGrid-v0", {"side": 3}),
        ("FrozenLake-v1", {"reward_schedule": (1, -1, 0)}),
    ],
)
def test_monte_carlo_values_lie_within_their_errors_of_the_exact_ones(name, arguments):
    with trained(0, "lt-a2c", name, gamma=0.6, env_config=arguments) as algorithm:
        agent, source = algorithm.agent(), algorithm.config.env_source()
    truth, mdp = sampled_values(agent, source, 40, 24), mdp_of(source.one().unwrapped)
    exact = mdp.values(tabulate(agent, mdp)[1], 0.6)[truth.points.argmax(1)]

    def excess(values):
        return np.sqrt(np.mean((truth.values - values) ** 2) / np.mean(truth.errors**2))

    assert 0.65 < excess(exact) < 1.35
    assert excess(exact + 0.3) > 1.35 and len(np.unique(exact)) > 3


@pytest.mark.parametrize(("ending", "value"), [("terminated", 1), ("truncated", 1 + 0.5 * 7)])
def test_fresh_returns_leave_only_an_envs_own_cut_to_the_critic(ending, value):
    env_config = {"length": 1, "ending": ending}
    with trained(0, "lt-a2c", Constant, gamma=0.5, env_config=env_config) as algorithm:
        agent, source = algorithm.agent(), algorithm.config.env_source()
    agent.model.critics.network.biases[-1].fill_(7)
    assert sampled_values(agent, source, 2, 2).values == pytest.approx(value)


def test_off_policy_the_reference_is_q_of_the_first_action():
    def env(_):
        return gym.wrappers.TimeLimit(Linear(), 5)

    settings = {"gamma": 0.3, "num_steps_sampled_before_learning_starts": 0}
    with learning(0, "lt-td3", env, exploration_noise=0.4, **settings) as algorithm:
        agent, source = algorithm.agent(), algorithm.config.env_source()
    agent.model.q.weights[-1].zero_()
    agent.model.q.biases[-1].fill_(6 / 0.7)
    truth = sampled_values(agent, source, 30, 16)
    x, action = truth.points.T
    scores = (truth.values - (x + 6 + 4 * action + 0.3 * 6 / 0.7)) / truth.errors
    assert 0.6 < np.sqrt(np.mean(scores**2)) < 1.5 and action.std() > 0.2


def test_a_wrapper_makes_the_table_void(monkeypatch):
    monkeypatch.setattr(sampled_values, "__defaults__", (2, 2))

    def doubled(_):
        return gym.wrappers.TransformReward(gym.make("RandomMDP-v0"), lambda reward: 2 * reward)

    with trained(0, "lt-a2c", doubled, gamma=0.0) as algorithm:
        assert true_values(algorithm.agent(), algorithm.config.env_source()).mdp is None


def test_an_env_that_draws_from_the_global_generators_is_measured_branch_by_branch():
    with trained(0, "lt-a2c", GlobalDice, gamma=0.0) as algorithm:
        truth = sampled_values(algorithm.agent(), algorithm.config.env_source(), 3, 2)
    assert truth.values.tolist() == [1, 1, 1] and len(np.unique(truth.points)) == 3


def test_an_env_that_cannot_repeat_an_episode_is_refused():
    class Unseeded(Constant):
        def observe(self):
            return np.random.default_rng().random(1, np.float32)

    with (
        trained(0, "lt-a2c", Unseeded) as algorithm,
        pytest.raises(InputError, match="np_random"),
    ):
        sampled_values(algorithm.agent(), algorithm.config.env_source())
