"""PPO's step: it neither collapses nor depends on how wide the action bounds are declared."""

import pytest
import torch
from helpers import same, trained, weights_after

from benchmarks.step_guard import returns
from rllib_ugtc.core.algorithms.losses import approximate_kl


@pytest.mark.parametrize("guarded", [True, False])
def test_a_converged_policy_stays_near_its_best(guarded):
    settings = {"lr": 0.01, "rollout_fragment_length": 32, "minibatch_size": 128}
    curve = returns(50_000, **settings, **({} if guarded else {"target_kl": None}))
    assert max(curve) > -1 and (min(curve[-30:]) > 2.5 * max(curve)) == guarded


def test_wide_bounds_are_learned_whether_or_not_they_fit():
    assert returns(200_000, env_config={"bound": 1000})[-1] > -0.5
    assert returns(100_000, env_config={"bound": 1000}, target_kl=None)[-1] < -20
    fitting = [returns(30_000, env_config={"bound": size, "reach": size}) for size in (1, 1024)]
    unguarded = returns(30_000, target_kl=None)
    assert fitting[0] == fitting[1] and fitting[0][-1] >= unguarded[-1] > -4


@pytest.mark.parametrize("target", [0.001, 0.02, None])
def test_no_update_moves_the_policy_beyond_the_limit(target, monkeypatch):
    settings = {"lr": 0.1, "num_epochs": 8, "target_kl": target, "normalize_observations": False}
    with trained(0, "ppo", "CartPole-v1", **settings) as algorithm:
        model, collect, samples = algorithm.get_module().model, algorithm.env_runner.collect, []
        monkeypatch.setattr(
            algorithm.env_runner, "collect", lambda *a: samples.append(collect(*a)) or samples[-1]
        )
        moves = []
        for _ in range(5):
            algorithm.train()
            rollout = samples[-1].rollout
            moves.append(float(approximate_kl(model.log_probs(rollout) - rollout.log_probs).mean()))
    assert 0 < max(moves) <= 1.5 * target + 1e-6 if target else max(moves) > 1.5 * 0.02


def test_an_update_within_the_limit_is_left_as_it_is():
    assert same(*(weights_after(4, "ppo", target_kl=target) for target in (0.05, None)))


def test_runaway_noise_is_blamed_on_the_entropy_bonus():
    settings = {"entropy_coeff": 100, "lr": 1.0, "target_kl": None, "clip_param": None}
    with pytest.raises(FloatingPointError, match="lower entropy_coeff"), torch.no_grad():
        weights_after(200, "ppo", "Pendulum-v1", **settings)


@pytest.mark.parametrize("side", [-1, 1])
def test_a_mean_beyond_a_bound_in_every_state_comes_back_to_it(side):
    with trained(0, "ppo", "Pendulum-v1", lr=1e-12, log_std_init=-2) as algorithm:
        _, bias = algorithm.get_module().model.actor.layers[-1]
        bias.fill_(5 * side)
        algorithm.train()
        assert float(bias) == pytest.approx(side, abs=0.05)
        assert algorithm.agent().act([1, 0, 0]) == pytest.approx(2 * side, abs=0.1)
