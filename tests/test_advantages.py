"""GAE, the gate and their blend, against plain loops and Stable-Baselines3."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import loop_gae, loop_ugtc
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.buffers import RolloutBuffer
from torch.testing import assert_close

from rllib_ugtc.core.advantages.critics import GatedCritics
from rllib_ugtc.core.advantages.estimators import Transitions, gae, uncertainty_gate
from rllib_ugtc.core.specs import GateSpec


def random_rollout(length=30, envs=5, seed=0, ending=0.1):
    """Transitions, and the values and next values of four critics, in float64."""
    rng = np.random.default_rng(seed)
    kind = rng.choice(3, (length, envs), p=[1 - ending, ending / 2, ending / 2])
    steps = Transitions(*map(torch.tensor, (rng.normal(size=kind.shape), kind == 1, kind == 2)))
    return steps, *torch.tensor(rng.normal(size=(2, 4, length, envs)))


def oracle(steps, values, next_values, gamma, lambda_):
    ends = steps.terminated, steps.truncated
    return torch.tensor(loop_gae(steps.rewards, values, next_values, *ends, gamma, lambda_))


def critics(**spec):
    return GatedCritics(1, "tanh", GateSpec(**spec), torch.Generator().manual_seed(0)).double()


def estimate(seed=0, **spec):
    generator = torch.Generator().manual_seed(seed)
    return critics(**spec).estimate(*random_rollout(), 0.97, generator=generator)


@pytest.mark.parametrize(("cut", "expected"), [(True, [2.606, 2.3]), (False, [1.31, 0.5])])
def test_a_time_limit_bootstraps_and_a_terminal_state_does_not(cut, expected):
    last = torch.tensor([[False], [True]])
    steps = Transitions(torch.ones(2, 1), last & (not cut), last & cut)
    advantages = gae(steps, torch.full((2, 1), 0.5), torch.tensor([[0.5], [2.0]]), 0.9, 0.8)
    assert advantages.flatten().tolist() == pytest.approx(expected)


@given(
    length=st.integers(1, 70),
    envs=st.integers(1, 3),
    seed=st.integers(0, 1000),
    ending=st.sampled_from([0, 0.1, 1]),
    gamma=st.floats(0, 1),
    lambda_=st.floats(0, 1),
)
def test_gae_equals_a_plain_loop(length, envs, seed, ending, gamma, lambda_):
    steps, values, next_values = random_rollout(length, envs, seed, ending)
    arguments = steps, values[0], next_values[0], gamma, lambda_
    assert_close(gae(*arguments), oracle(*arguments))


@pytest.mark.parametrize(("gamma", "lambda_"), [(1, 1), (0.999, 0.99), (0.9, 0.5)])
def test_gae_keeps_its_precision_over_a_long_float32_rollout(gamma, lambda_):
    steps, values, next_values = random_rollout(2049, 1, ending=0)
    expected = oracle(steps, values[0], next_values[0], gamma, lambda_)
    steps.rewards = steps.rewards.float()
    found = gae(steps, values[0].float(), next_values[0].float(), gamma, lambda_)
    assert_close(found, expected.float(), atol=1e-4, rtol=1e-5)


def test_gae_equals_stable_baselines3s():
    steps, values, finals = random_rollout(41, ending=0.2)
    steps = Transitions(*(column[:-1] for column in vars(steps).values()))
    values, finals = values[0], finals[0, :-1]
    ended = (steps.terminated | steps.truncated).numpy()
    buffer = RolloutBuffer(40, spaces.Discrete(2), spaces.Discrete(2), "cpu", 0.9, 0.97, n_envs=5)
    buffer.rewards[:] = steps.rewards + 0.97 * finals * steps.truncated  # as its collector does
    buffer.values[:], buffer.episode_starts[1:] = values[:-1], ended[:-1]
    buffer.compute_returns_and_advantage(values[-1], ended[-1])

    next_values = torch.where(steps.truncated, finals, values[1:])
    found = gae(steps, values[:-1], next_values, 0.97, 0.9)
    np.testing.assert_allclose(found, buffer.advantages, atol=1e-5)


def test_ugtc_equals_a_plain_loop():
    steps, values, next_values = random_rollout()
    ends = steps.terminated, steps.truncated
    advantages, gate = loop_ugtc(steps.rewards, values, next_values, *ends, 0.97)
    np.testing.assert_allclose(estimate().advantages, advantages, atol=1e-6)
    np.testing.assert_allclose(estimate().gate, gate, atol=1e-6)


@pytest.mark.parametrize(("gate", "rows", "lambda_"), [(0, [0], 0.80), (1, [1, 2, 3], 0.99)])
def test_each_limit_of_the_gate_is_gae_and_its_critics_regress_on_that(gate, rows, lambda_):
    steps, values, next_values = random_rollout()
    mean = values[rows].mean(0)
    expected = oracle(steps, mean, next_values[rows].mean(0), 0.97, lambda_)
    assert_close(estimate(gate="constant", gate_constant=gate).advantages, expected)
    assert_close(estimate().targets[rows], (expected + mean).expand(len(rows), -1, -1))


def test_the_gate_trusts_the_long_horizon_where_the_ensemble_agrees():
    gate = uncertainty_gate(torch.tensor([0.0, 2.0, 4.0, 1e9]), torch.tensor(2.0), 5)
    assert_close(gate, torch.sigmoid(torch.tensor([5.0, 0.0, -5.0, -torch.inf])))


def test_an_ensemble_in_full_agreement_gives_finite_advantages():
    steps, values, next_values = random_rollout()
    found = critics().estimate(steps, 0 * values, 0 * next_values, 0.97)
    assert found.advantages.isfinite().all()
    assert found.gate.min() > 0.99


def test_the_controls_spoil_only_the_gate():
    plain = estimate()
    fast, slow = (estimate(gate="constant", gate_constant=u).advantages for u in (0, 1))
    controls = {name: estimate(gate=name) for name in ("constant", "inverted", "shuffled")}
    assert (controls["constant"].gate == 0.5).all()
    assert_close(controls["inverted"].gate, 1 - plain.gate)
    shuffled = controls["shuffled"].gate
    assert_close(shuffled.flatten().sort().values, plain.gate.flatten().sort().values)
    assert (shuffled != plain.gate).float().mean() > 0.9
    for control in controls.values():
        assert_close(control.advantages, control.gate * slow + (1 - control.gate) * fast)
        assert_close(control.targets, plain.targets)


def test_the_shuffle_follows_its_generator():
    first, again, other = (estimate(seed, gate="shuffled").gate for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_the_typical_disagreement_starts_at_the_first_batch_and_moves_only_when_tracked():
    gated, (steps, values, next_values) = critics(), random_rollout()
    first = values[1:].std(0).mean().item()
    gated.track(gated.estimate(steps, values, next_values, 0.97))
    second = gated.estimate(steps, 3 * values, next_values, 0.97)
    assert gated.typical_disagreement.item() == pytest.approx(first)

    ends = steps.terminated, steps.truncated
    _, gate = loop_ugtc(steps.rewards, 3 * values, next_values, *ends, 0.97, typical=first)
    np.testing.assert_allclose(second.gate, gate, atol=1e-6)
    gated.track(second)
    assert gated.typical_disagreement.item() == pytest.approx(0.99 * first + 0.01 * 3 * first)
