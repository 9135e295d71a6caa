"""The sampled critic within a whole on-policy update."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import loop_gae, same, trained, weights_after
from toy_envs import Follow

from rllib_ugtc import InputError
from rllib_ugtc.settings.resolve import resolve

RAW = {"normalize_observations": False, "normalize_returns": False}
CHAIN = {"critic_lr": 5e-3, "inner_steps": 5, "pseudo_population": 10_000, "prior_std": 1.0}
ONE_STEP = {"num_epochs": 1, "minibatch_size": None, "grad_clip": None, "optimizer": "sgd"}


def decay(power, scale=0.1):
    return {"scale": scale, "offset": 10, "power": power}


def trainer_of(algorithm):
    return algorithm.learner_group._learner.trainer


def vector(module):
    return torch.cat([parameter.flatten() for parameter in module.parameters()])


def test_the_papers_schedules_reach_the_actor_and_the_chain():
    settings = {"lr": decay(0.5), "critic_lr": decay(0.8, 1e-3), "preconditioned": False}
    with trained(0, "lt-a2c", noise_scale=0.5, **settings) as algorithm:
        for k in range(1, 5):
            figures = algorithm.train()["learners"]["default_policy"]
            assert figures["lr"] == pytest.approx(0.1 / (10 + k**0.5))
            epsilon = 1e-3 / (10 + k**0.8)
            assert figures["chain_step_size"] == pytest.approx(epsilon * 32 / (2 * 0.5**2), 1e-5)


@pytest.mark.parametrize(
    ("alpha", "beta", "allowed"),
    [
        (1, 0.5, True),
        (0.6, 0.6, True),
        (0.5, 0.6, False),
        (0.9, 0.4, False),
        (1.1, 0.8, False),
        (0, 0, False),
    ],
)
def test_the_schedules_powers_must_meet_the_papers_constraint(alpha, beta, allowed):
    given = {"method": "lt-a2c", "lr": decay(beta), "critic_lr": decay(alpha)}
    if allowed:
        assert resolve(given).critic_lr["power"] == alpha
    else:
        with pytest.raises(InputError, match=r"critic_lr=.*0 < β ≤ α ≤ min\(1, 2β\)"):
            resolve(given)


@pytest.mark.parametrize("method", ["lt-ppo", "lt-sac"])
def test_the_papers_step_needs_a_step_size_of_the_users_own(method):
    with pytest.raises(InputError, match="set critic_lr"):
        resolve({"method": method, "preconditioned": False})


def test_a_plain_sgd_actor_follows_the_advantages_of_the_newly_sampled_critic():
    settings = RAW | CHAIN | ONE_STEP | {"lr": 0.1, "gamma": 0.9, "lambda_": 0.8}
    settings |= {"normalize_advantages": False, "entropy_coeff": 0.0, "critic_lr": 0.1}
    with trained(0, "lt-a2c", **settings) as idle, trained(1, "lt-a2c", **settings) as stepped:
        rollout, old, new = idle.env_runner.sample(), idle.module.model, stepped.module.model
    observations, steps = rollout.observations.float(), rollout.steps

    def actor_after_a_step_with(critic):
        values = critic.values(observations.flatten(0, 1)).view(9, 4)
        ends = steps.terminated, steps.truncated
        advantages = loop_gae(steps.rewards, values[:-1], values[1:], *ends, 0.9, 0.8)
        first, last = old.actor.layers
        w1, b1, w2, b2 = (part[0].clone().requires_grad_() for part in (*first, *last))
        logits = w2 @ (w1 @ observations[:-1].flatten(0, 1).T + b1).tanh() + b2
        log_probs = logits.log_softmax(0).gather(0, rollout.actions.view(1, -1).long())
        (log_probs * torch.from_numpy(advantages).flatten()).mean().backward()
        return torch.cat([(p + 0.1 * p.grad).flatten() for p in (w1, w2, b1, b2)])

    torch.testing.assert_close(vector(new.actor), actor_after_a_step_with(new))
    assert (vector(new.actor) - actor_after_a_step_with(old)).abs().max() > 1e-3


def test_the_actors_optimiser_and_its_gradient_clip_leave_the_chain_alone():
    critics = []
    for settings in ({"lr": 0.0, "grad_clip": 1e-6}, {"lr": 0.1, "grad_clip": None}):
        with trained(1, "lt-ppo", **CHAIN | settings) as algorithm:
            critics.append(vector(algorithm.module.model.critics))
    with trained(0, "lt-ppo") as idle:
        assert not torch.equal(critics[0], vector(idle.module.model.critics))
    assert torch.equal(*critics)


@pytest.mark.parametrize("method", ["lt-ppo", "ugtc-lt-a2c"])
@pytest.mark.parametrize("normalize_returns", [True, False])
def test_the_chain_is_the_same_at_a_hundred_times_the_reward(method, normalize_returns):
    found = []
    for scale in (1, 100):
        settings = {"env_config": {"reward_scale": scale}, "normalize_returns": normalize_returns}
        with trained(6, method, "RandomMDP-v0", **CHAIN, **settings) as algorithm:
            found.append(algorithm.agent().value(np.arange(30)) / scale)
    assert np.allclose(*found, atol=1e-3) == normalize_returns


@pytest.mark.parametrize("method", ["lt-a2c", "ugtc-lt-ppo"])
def test_the_chain_learns_rewards_that_begin_late(method):
    settings = CHAIN | {"gamma": 0.0, "lr": 0.0, "log_std_init": -5, "num_epochs": 1}
    late = {"scale": 100.0, "silent_steps": 80}
    with trained(120, method, Follow, env_config=late, **settings) as algorithm:
        x = np.linspace(-0.9, 0.9, 7, dtype=np.float32)[:, None]
        agent = algorithm.agent()
    truth = -100 * (agent.act(x) - Follow.best(x))[:, 0] ** 2
    assert np.abs(agent.value(x) - truth).mean() < 0.2 * truth.std()


def test_the_chain_learns_a_sparse_reward():
    settings = {"env_config": {"side": 5}, "num_envs_per_env_runner": 32, "gamma": 0.9, "lr": 0.0}
    with trained(150, "lt-a2c", "SparseGrid-v0", **CHAIN, **settings, num_epochs=1) as algorithm:
        agent = algorithm.agent()
    mdp = gym.make("SparseGrid-v0", side=5).unwrapped.mdp
    truth = mdp.values(np.full((25, 4), 0.25), 0.9)[:-1]
    assert np.abs(agent.value(mdp.observe(np.arange(24))) - truth).mean() < 0.5 * truth.std()


@pytest.mark.parametrize(("envs", "iterations"), [(4, 300), (64, 50), (512, 30)])
def test_one_step_size_serves_batches_from_32_to_4096(envs, iterations):
    settings = CHAIN | {"num_envs_per_env_runner": envs, "gamma": 0.5, "lr": 0.0, "num_epochs": 1}
    truth = gym.make("RandomMDP-v0").unwrapped.mdp.values(np.full((30, 4), 0.25), 0.5)
    with trained(0, "lt-a2c", "RandomMDP-v0", **settings) as algorithm:
        misses = [np.abs(algorithm.agent().value(np.arange(30)) - truth).mean()]
        for _ in range(iterations):
            algorithm.train()
        misses.append(np.abs(algorithm.agent().value(np.arange(30)) - truth).mean())
    assert misses[1] < 0.15 and misses[0] > 0.3


@pytest.mark.parametrize("estimator", ["none", "monte_carlo", "kernel"])
def test_each_of_ugtcs_four_critics_is_its_own_chain(estimator):
    with trained(2, "ugtc-lt-ppo", importance_weight=estimator, **CHAIN) as algorithm:
        trainer = trainer_of(algorithm)
    chain, generator = trainer.chain, torch.Generator().manual_seed(0)
    inputs, returns = torch.randn(32, 4, generator=generator), torch.randn(32, generator=generator)
    for parameter in chain.network.parameters():
        parameter[:] = parameter[0].clone()
    state, start = copy.deepcopy(chain.state_dict()), chain.flat.values.clone()

    @torch.inference_mode()
    def moved(returns):
        chain.load_state_dict(state)
        chain.flat.values.copy_(start)
        chain.advance(inputs, returns, returns, 5e-3, torch.Generator().manual_seed(1))
        return [torch.cat([p[m].flatten() for p in chain.network.parameters()]) for m in range(4)]

    alike = moved(returns.repeat(4, 1))
    assert torch.pdist(torch.stack(alike)).min() > 1e-3
    unlike = moved(returns * torch.tensor([[1], [1], [30], [1]]))
    assert list(map(torch.equal, alike, unlike, strict=False)) == [True, True, False, True]
    assert chain.variance.argmax() == 2


def test_chains_that_start_alike_on_the_same_returns_part_only_by_their_own_noise():
    spreads = []
    for gain in (0.0, 1.0):
        with trained(0, "ugtc-lt-ppo", noise_gain=gain, **CHAIN) as algorithm:
            for parameter in algorithm.module.model.critics.parameters():
                parameter[:] = parameter[0].clone()
            spreads.append(algorithm.train()["learners"]["default_policy"]["disagreement"])
    assert spreads[0] < 1e-5 and spreads[1] > 1e-3


@pytest.mark.parametrize(
    "change",
    [
        {"sampler": "sgld"},
        {"friction": 0.5},
        {"inner_steps": 2},
        {"critic_lr": 1e-3},
        {"pseudo_population": 100},
        {"prior_std": 0.1},
        {"noise_scale": 3.0},
        {"noise_gain": 0.5},
        {"importance_weight": "kernel"},
        {"importance_weight": "monte_carlo"},
        {"preconditioned": False},
    ],
    ids=str,
)
def test_no_setting_of_the_chain_is_ignored(change):
    base = CHAIN | {"sampler": "sghmc", "friction": 0.1, "importance_weight": "none"}
    assert not same(weights_after(2, "lt-ppo", **base), weights_after(2, "lt-ppo", **base | change))


def test_a_chain_that_diverges_names_its_own_step_size():
    with pytest.raises(FloatingPointError, match="critic_lr"):
        weights_after(5, "lt-ppo", preconditioned=False, critic_lr=1e4, noise_scale=0.01)
