"""The pool of critic samples, and the value intervals that an agent gives."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import trained
from scipy.stats import norm
from toy_envs import Constant, Follow

from rllib_ugtc import InputError, load_agent
from rllib_ugtc.agent.calibration.truth import tabulate
from rllib_ugtc.core.intervals.beliefs import measure_errors, measure_q_errors
from rllib_ugtc.core.intervals.pool import WINDOW, Pool

CHAIN = {"critic_lr": 5e-3, "inner_steps": 2, "pseudo_population": 10_000, "num_epochs": 1}
FIXED = CHAIN | {"lr": 0.0, "gamma": 0.8, "num_envs_per_env_runner": 32, "minibatch_size": None}
STATES = np.arange(30)


def exact(agent):
    settings = agent.settings
    mdp = gym.make(settings.env, **settings.env_config).unwrapped.mdp
    return mdp.values(tabulate(agent, mdp)[1], settings.gamma)


def size(module):
    return sum(tensor.numel() for tensor in module.state_dict().values())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("intervals")
    with trained(40, "ugtc-lt-ppo", Follow, **CHAIN | {"gamma": 0.5, "lr": 0.0}) as algorithm:
        algorithm.save_to_path(path)
        return algorithm.agent(), path


@pytest.mark.parametrize("method", ["lt-ppo", "ugtc-lt-ppo"])
def test_the_pool_is_bounded_and_each_sample_keeps_its_normalisers(method):
    with trained(1, method) as algorithm:
        model = algorithm.module.model
    generator = torch.Generator().manual_seed(0)
    pool, points, history = Pool(model, 8), torch.randn(5, 4, generator=generator), {}
    points[0, 0], empty = 1e4, size(pool)
    for iteration in range(1, 301):
        drift = iteration * torch.randn(4, 4, generator=generator)
        model.observations.update(drift + iteration)
        model.returns.update(drift[0] - iteration)
        model.critics.network.biases[0].add_(0.1)
        history[iteration] = model.values(points)
        pool.offer(model, points, iteration)
    assert size(pool) == empty
    times = [t for t in sorted(pool.drawn_at.tolist()) if t > (1 - WINDOW) * pool.drawn_at.max()]
    assert len(times) >= 6 and times[-1] > 285 and times[-1] - times[0] > 0.7 * WINDOW * 300
    sources = []
    for time, sample in zip(times, pool.values(points)[-len(times) :], strict=True):
        misses = (history[time] - sample).abs().amax(1)
        assert misses.min() < 1e-5 * sample.abs().max()
        sources.append(misses.argmin().item())
    assert set(sources) == ({1, 2, 3} if "ugtc" in method else {0})  # never the fast critic


@pytest.mark.parametrize(("memory", "worth"), [(0.0, (30, 65)), (0.9, (1, 12))])
def test_the_pool_reports_its_width_and_what_it_is_worth(memory, worth):
    with trained(0, "lt-ppo") as algorithm:
        model = algorithm.module.model
    pool, points, random = Pool(model, 64), torch.zeros(3, 4), np.random.default_rng(0)
    levels = [random.normal()]
    for index in range(64):
        levels.append(memory * levels[-1] + np.sqrt(1 - memory**2) * random.normal())
        model.critics.network.biases[-1].fill_(levels[-1])
        pool.offer(model, points, 1000 + 5 * index)
    assert pool.width == pytest.approx(3.92 * np.std(levels[1:]), rel=0.05)
    assert worth[0] < pool.effective_size < worth[1]


def test_one_observation_gives_numbers_and_many_give_arrays(run):
    agent, x = run[0], np.linspace(-1, 1, 700, dtype=np.float32)[:, None]
    value, low, high = many = agent.value_interval(x)
    assert value.shape == (700,) and (low < value).all() and (value < high).all()
    for index in (0, 350, 699):
        one = agent.value_interval(x[index])
        assert all(isinstance(number, float) for number in one)
        np.testing.assert_allclose(one, [part[index] for part in many], rtol=1e-3)


def test_intervals_are_the_same_after_saving_and_loading(run):
    agent, path = run
    x = np.linspace(-1, 1, 9, dtype=np.float32)[:, None]
    np.testing.assert_array_equal(load_agent(path).value_interval(x), agent.value_interval(x))
    with trained(0, "ugtc-lt-ppo", Follow, **CHAIN) as resumed:
        resumed.restore_from_path(path)
        np.testing.assert_array_equal(resumed.agent().value_interval(x), agent.value_interval(x))


def test_intervals_are_nested_in_their_level(run):
    x, levels = np.zeros(1, np.float32), [0.01, 0.5, 0.95, 0.999]
    values, lows, highs = np.array([run[0].value_interval(x, level) for level in levels]).T
    assert np.ptp(values) == 0 and (np.diff(lows) < 0).all() and (np.diff(highs) > 0).all()
    assert run[0].value_interval(x) == run[0].value_interval(x, level=0.95)
    deviations = (highs - lows) / np.diff(norm.interval(levels), axis=0)[0]
    np.testing.assert_allclose(deviations, deviations[0])


def test_intervals_widen_where_training_never_went(run):
    _, low, high = run[0].value_interval(np.array([[0.0], [8.0], [-8.0]], np.float32))
    assert (high - low)[1:].min() > 1.5 * (high - low)[0]


@pytest.mark.parametrize("level", [0, 1, 95, -0.5, float("nan")])
def test_a_level_outside_zero_and_one_is_refused(run, level):
    with pytest.raises(InputError, match=r"level=.* between 0 and 1"):
        run[0].value_interval(np.zeros(1, np.float32), level)


def test_other_mistakes_are_refused_with_the_mend(run):
    x = np.zeros(1, np.float32)
    with pytest.raises(ValueError, match="NaN"):
        run[0].value_interval(x * np.nan)
    with pytest.raises(InputError, match="use value_interval"):
        run[0].q_interval(x, [3.0])
    with trained(1, "ugtc-ppo", Follow) as plain, pytest.raises(InputError, match="ugtc-lt-ppo"):
        plain.agent().value_interval(x)


@pytest.mark.parametrize("env", [Follow, Constant])
def test_a_young_run_is_refused_until_its_intervals_are_finite(env):
    answers = []
    with trained(0, "lt-a2c", env, **CHAIN) as algorithm:
        for _ in range(14):
            try:
                answers.append(algorithm.agent().value_interval(np.zeros(1, np.float32)))
            except InputError as error:
                assert "train it for longer" in str(error) and not answers
            algorithm.train()
    assert 0 < len(answers) < 13 and np.isfinite(answers).all()


def test_intervals_are_in_reward_units():
    found = []
    for scale in (1, 128):
        with trained(20, "lt-a2c", "RandomMDP-v0", env_config={"reward_scale": scale}) as algorithm:
            found.append(np.array(algorithm.agent().value_interval(STATES)) / scale)
    np.testing.assert_allclose(*found, atol=1e-3)


@pytest.mark.parametrize("slope", [0.0, 3.0])
def test_measured_errors_match_their_stated_variance(slope):
    generator = torch.Generator().manual_seed(0)
    visits = torch.randint(5, 60, (12, 1000), generator=generator).double()
    times = (torch.arange(12.0).double() + 0.5) / 12 - 1
    now, slopes = torch.randn(2, 1000, generator=generator).double()
    noise = 2 * visits.sqrt() * torch.randn(visits.shape, generator=generator)
    totals = visits * (now + slope * slopes * times[:, None]) + noise
    errors = measure_errors(visits, totals, 4 * visits, times)
    scores = (errors.mean + errors.drift - now) / (errors.noise + errors.drift_variance).sqrt()
    assert 0.85 < scores.std() < 1.1
    assert (((errors.mean - now) / errors.noise.sqrt()).std() > 5) == bool(slope)


@pytest.fixture(scope="module")
def agents():
    found = []
    for seed in range(12):
        settings = FIXED | {"seed": seed, "env_config": {"layout": seed}}
        with trained(160, "lt-a2c", "RandomMDP-v0", **settings) as algorithm:
            found.append(algorithm.agent())
    return found


def coverage(agents, level=0.95, narrowing=1.0):
    hits = []
    for agent in agents:
        value, _, high = agent.value_interval(STATES, level)
        hits.append(np.abs(exact(agent) - value) <= (high - value) / narrowing)
    return np.mean(hits)


def test_intervals_cover_a_fixed_policys_values_and_half_as_wide_would_not(agents):
    assert 0.90 <= coverage(agents) < 1
    assert 0.40 <= coverage(agents, level=0.5) <= 0.70
    assert coverage(agents, narrowing=2) < 0.85


def test_the_intervals_centre_is_nearer_the_truth_than_the_latest_critic(agents):
    centre = np.mean([(a.value_interval(STATES)[0] - exact(a)) ** 2 for a in agents])
    assert centre < np.mean([(a.value(STATES) - exact(a)) ** 2 for a in agents])


def test_on_continuous_observations_the_ledgers_noise_does_not_spoil_the_centre():
    with trained(
        160, "lt-a2c", Follow, **FIXED | {"gamma": 0.0, "num_envs_per_env_runner": 8}
    ) as run:
        agent, x = run.agent(), np.linspace(-1, 1, 1000, dtype=np.float32)[:, None]
    variance = norm.expect(lambda noise: (4 * np.clip(noise, -1, 1)) ** 2)
    truth = -((6 - Follow.best(x[:, 0])) ** 2) - variance
    centre, low, high = agent.value_interval(x)
    pooled = agent.beliefs.pool.values(torch.from_numpy(x)).mean(0).numpy()
    assert np.mean((low <= truth) & (truth <= high)) >= 0.9
    assert np.linalg.norm(centre - truth) < 1.6 * np.linalg.norm(pooled - truth)


def test_the_ledger_mends_an_error_that_all_samples_share(agents):
    spoiled = []
    for agent in agents:
        twin = copy.copy(agent)
        vars(twin).pop("beliefs", None)
        shift = agent.evidence["pool.return_shift"] + 2
        twin.evidence = agent.evidence | {"pool.return_shift": shift}
        assert (twin.beliefs.pool.values(torch.eye(30)).numpy() > exact(agent)).all()
        spoiled.append(twin)
    assert coverage(spoiled) >= 0.88


def test_an_error_that_all_q_values_share_is_found_where_no_single_cell_shows_it():
    generator, blocks, cells = torch.Generator().manual_seed(0), 14, 400
    visits = (torch.rand(blocks, cells, generator=generator) < 0.4).double()
    visits[3] = 0  # as when all of a block's cells have been given to other anchors
    errors = visits * (0.5 + 3 * torch.randn(blocks, cells, generator=generator))
    tables = [table[:, visits.any(0)] for table in (visits, errors, errors.square())]
    times = torch.linspace(-0.96, -0.04, blocks).double()
    found, cell_by_cell = (m(*tables, times) for m in (measure_q_errors, measure_errors))
    expected_noise = 3 / visits.sum().sqrt()
    assert expected_noise / 2 < found.drift_variance.sqrt() < 2 * expected_noise
    assert abs(found.drift - 0.5) < 3 * expected_noise and abs(found.mean.mean()) < 0.1
    assert (cell_by_cell.noise.sqrt() > 0.5).all()
