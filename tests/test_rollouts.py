"""What a runner gathers, what evaluation counts, and what `train()` reports."""

import gc
import math
import pickle
import random
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import loop_ugtc, same, trained, weights, weights_after
from torch.testing import assert_close
from toy_envs import Broken, Clock, Constant, Follow, GlobalDice, Growing

from rllib_ugtc.core import seeding
from rllib_ugtc.core.data.rollout import join, map_columns
from rllib_ugtc.envs.source import EnvSource
from rllib_ugtc.envs.stepper import Stepper
from rllib_ugtc.errors import EnvError


@pytest.mark.parametrize("ending", ["truncated", "terminated", "both"])
def test_a_rollout_holds_true_transitions_only_and_goes_on_where_the_last_stopped(ending):
    with trained(0, env=Clock, env_config={"ending": ending}, gamma=0.5) as algorithm:
        first, second = algorithm.env_runner.sample(), algorithm.env_runner.sample()
    lengths = 3 + torch.arange(4)
    for rollout, start in ((first, 0), (second, 8)):
        time = (start + torch.arange(9))[:, None] % lengths
        last = time[:-1] == lengths - 1
        assert rollout.observations[..., 1].tolist() == time.tolist()
        assert (rollout.steps.rewards == 1).all()
        assert torch.equal(rollout.steps.truncated, last & (ending == "truncated"))
        assert torch.equal(rollout.steps.terminated, last & (ending != "truncated"))
        assert_close(rollout.running_returns, 2 - 0.5 ** time[:-1])
        finals = [[env, 3 + env] for env, _ in rollout.steps.truncated.T.nonzero().tolist()]
        assert rollout.final_observations.tolist() == finals


@pytest.mark.parametrize("length", [8, 300])
def test_the_runners_advantages_equal_a_plain_loop_on_the_states_truly_reached(length):
    with trained(2, env=Clock, rollout_fragment_length=length) as algorithm:
        rollout, model = algorithm.env_runner.sample(), algorithm.get_module().model
    seen = rollout.observations[:-1].flatten(0, 1)
    values = (model.values(x).view(4, length, 4) for x in (seen, seen + torch.tensor([0, 1])))
    steps, unit = rollout.steps, model.returns.scale.item()
    typical = model.critics.typical_disagreement.item() * unit
    expected, _ = loop_ugtc(
        steps.rewards, *values, steps.terminated, steps.truncated, 0.99, typical
    )
    np.testing.assert_allclose(rollout.estimate.advantages, expected, atol=1e-3)


def test_joined_rollouts_keep_each_final_observation_with_its_episode():
    with trained(2, env=Clock) as algorithm:
        parts = [algorithm.env_runner.sample() for _ in range(2)]
        whole = join(parts)
        assert_close(vars(algorithm.get_module().model.estimate(whole)), vars(whole.estimate))


def test_a_rollout_crosses_processes_unchanged():
    with trained(0, env=Clock) as algorithm:
        rollout = algorithm.env_runner.sample()
    verdicts = []
    copied = pickle.loads(pickle.dumps(rollout))
    map_columns(
        lambda _, a, b: verdicts.append(a.dtype == b.dtype and torch.equal(a, b)), rollout, copied
    )
    assert verdicts
    assert all(verdicts)


def test_the_batched_cartpole_follows_gymnasiums_across_resets():
    stepper = Stepper(EnvSource.find("CartPole-v1", {"max_episode_steps": 20}), 3)
    stepper.reset([1, 2, 3])
    rng, endings, ages = np.random.default_rng(0), set(), np.zeros(3)
    reference = gym.make("CartPole-v1").unwrapped
    for _ in range(150):
        before, actions = stepper.observations, rng.integers(2, size=(3, 1))
        assert (np.abs(before[ages == 0]) <= 0.05).all()
        step = stepper.step(actions)
        ages += 1
        for env in range(3):
            reference.reset(seed=0)
            reference.state = before[env]
            reached, reward, terminated, *_ = reference.step(actions[env, 0])
            np.testing.assert_allclose(step.reached[env], reached, atol=1e-5)
            assert (step.rewards[env], step.terminated[env]) == (reward, terminated)
            assert step.truncated[env] == (ages[env] == 20 and not terminated)
            endings.add((terminated, bool(step.truncated[env])))
        ages[step.terminated | step.truncated] = 0
    assert len(endings) == 3


def test_the_reported_return_is_the_mean_of_the_last_100_episodes():
    with trained(0, env=Growing, num_envs_per_env_runner=1, rollout_fragment_length=60) as algo:
        first, second = algo.train()["env_runners"], algo.train()["env_runners"]
    assert first["episode_return_mean"] == np.mean(range(1, 61))
    assert second["episode_return_mean"] == np.mean(range(21, 121))
    assert (second["num_episodes"], second["num_episodes_lifetime"]) == (60, 120)


def test_evaluation_does_not_favour_short_episodes():
    config = {"length": 1, "stride": 10}
    with trained(0, env=Clock, env_config=config, evaluation_duration=3) as algorithm:
        score = algorithm.evaluate()["env_runners"]
    assert (score["num_episodes"], score["episode_return_mean"]) == (3, np.mean([41, 51, 61]))


@pytest.mark.parametrize("episodes", [1, 23])
def test_evaluation_plays_the_episodes_asked_for(episodes):
    with trained(0, env=Constant, evaluation_duration=episodes) as algorithm:
        assert algorithm.evaluate()["env_runners"]["num_episodes"] == episodes


@pytest.mark.parametrize("env", ["CartPole-v1", "toy_envs:ToyConstant-v0"])
def test_a_time_limit_of_minus_one_is_none_as_in_gymnasium(env):
    with trained(0, env=env, env_config={"max_episode_steps": -1}) as algorithm:
        assert algorithm.evaluate()["env_runners"]["episode_len_min"] > 1


def test_evaluation_takes_the_most_likely_action_from_the_same_starts():
    scores = []
    for log_std in (0, 3):
        with trained(0, env=Follow, log_std_init=log_std) as algorithm:
            scores += [algorithm.evaluate(), algorithm.evaluate()]
    assert all(score == scores[0] for score in scores)


@pytest.mark.parametrize("env", ["CartPole-v1", GlobalDice])
def test_evaluation_does_not_disturb_training(env):
    assert same(weights_after(3, env=env, evaluation_interval=1), weights_after(3, env=env))


def test_evaluation_comes_at_its_interval_and_at_the_end():
    with trained(0, evaluation_interval=2, steps=5 * 32) as algorithm:
        results = [algorithm.train() for _ in range(5)]
    assert ["evaluation" in result for result in results] == [False, True, False, True, True]
    assert [result["done"] for result in results] == [False] * 4 + [True]


def test_an_endless_episode_takes_bounded_memory_and_is_cut_in_evaluation():
    settings = {"rollout_fragment_length": 100, "evaluation_max_episode_steps": 50}
    with trained(3, env=Constant, env_config={"ending": "never"}, **settings) as algorithm:
        tracemalloc.start()
        try:
            for _ in range(10):
                result = algorithm.train()
            gc.collect()
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert held < 4000 * 12  # less than an observation, an action and a reward for each step
        assert math.isnan(result["env_runners"]["episode_return_mean"])
        assert algorithm.evaluate()["env_runners"]["episode_len_mean"] == 50


@pytest.mark.parametrize(
    ("method", "env", "settings"),
    [
        ("ugtc-ppo", "CartPole-v1", {"gate": "shuffled"}),
        ("ppo", "Pendulum-v1", {"use_sde": True}),
        ("ugtc-a2c", GlobalDice, {}),
    ],
)
def test_the_same_seed_gives_the_same_weights(method, env, settings):
    results = []
    for seed, unrelated in ((1, 10), (1, 11), (2, 10)):
        for seed_global in (torch.manual_seed, np.random.seed, random.seed):
            seed_global(unrelated)
        results.append(weights_after(3, method, env, seed=seed, **settings))
    assert same(results[0], results[1])
    assert not same(results[0], results[2])


def test_no_two_streams_share_a_seed():
    drawn = [
        number
        for seed in range(5)
        for stream in seeding.Stream
        for worker in range(5)
        for number in seeding.seeds(seed, stream, worker, 0, count=4)
    ]
    assert len(set(drawn)) == len(drawn)


def test_neighbouring_runs_share_no_env_start():
    starts = set()
    for seed in (0, 1, 2):
        with trained(0, env=Follow, seed=seed) as algorithm:
            starts |= set(algorithm.env_runner.sample().observations[0].flatten().tolist())
    assert len(starts) == 12


def test_training_leaves_the_callers_torch_as_it_was():
    state = torch.get_rng_state()
    with trained(1, num_threads=2) as algorithm:
        algorithm.evaluate()
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == 1
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("fault", ["reward", "observation"])
def test_a_number_that_is_not_finite_stops_training_before_it_is_learned(fault):
    with trained(0, env=Broken, env_config={"fault": fault}) as algorithm:
        before = weights(algorithm)
        with pytest.raises(EnvError, match=f"{fault}.* of env 0 is (nan|inf) at its step 6"):
            algorithm.train()
        assert same(weights(algorithm), before)


def test_a_diverging_update_stops_training_and_keeps_finite_weights():
    with trained(0, env=Follow, optimizer="sgd", lr=1e30, grad_clip=None) as algorithm:
        with pytest.raises(FloatingPointError, match="lower lr"):
            algorithm.train()
        assert all(np.isfinite(array).all() for array in weights(algorithm).values())
