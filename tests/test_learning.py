"""Tasks with known answers, learned through the whole Algorithm."""

import numpy as np
import pytest
from helpers import same, trained, weights_after
from toy_envs import Constant, Follow

STATES = np.linspace(-0.9, 0.9, 7, dtype=np.float32)[:, None]
FOLLOW = {"gamma": 0.5, "lr": 0.01, "num_envs_per_env_runner": 8, "log_std_init": -1}


def policy_and_values(iterations, method, env_config, **settings):
    with trained(iterations, method, Follow, env_config=env_config, **FOLLOW | settings) as algo:
        agent = algo.get_module().agent
        return agent.act(STATES), agent.value(STATES)


@pytest.mark.parametrize("method", ["ppo", "ugtc-ppo", "ugtc-a2c"])
@pytest.mark.parametrize("ending", ["truncated", "terminated"])
def test_a_time_limited_task_is_worth_the_endless_sum_unless_the_limit_is_terminal(method, ending):
    lr = [[0, 0.03], ["100%", 0.001]]
    settings = {"gamma": 0.8, "lr": lr, "steps": 150 * 32, "env_config": {"ending": ending}}
    with trained(150, method, Constant, **settings) as algorithm:
        value = algorithm.get_module().agent.value(np.zeros(1))
    if ending == "truncated":
        assert value == pytest.approx(1 / (1 - 0.8), abs=0.05)
    else:
        assert value < 2.5


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("ppo", {}),
        ("ugtc-ppo", {}),
        ("ugtc-ppo", {"use_sde": True, "log_std_init": -2}),
        ("a2c", {"lr": 0.003, "num_epochs": 1}),
        ("ugtc-a2c", {"lr": 0.003, "num_epochs": 1}),
        ("ppo", {"lr": 0}),
    ],
)
def test_the_best_action_is_found_between_asymmetric_bounds(method, settings):
    actions, _ = policy_and_values(80, method, {}, **settings)
    error = np.abs(actions - Follow.best(STATES)).mean()
    assert error > 1 if settings == {"lr": 0} else error < 0.4


@pytest.mark.parametrize("method", ["ppo", "ugtc-ppo", "a2c", "ugtc-a2c"])
@pytest.mark.parametrize("silent_steps", [0, 20], ids=["dense", "no reward at first"])
def test_the_reward_scale_changes_the_values_and_not_the_policy(method, silent_steps):
    (small, small_values), (large, large_values) = (
        policy_and_values(10, method, {"scale": scale, "silent_steps": silent_steps}, lr=0.003)
        for scale in (1e-3, 1e3)
    )
    assert np.abs(small - 6).max() > 0.2  # it has moved from the middle
    np.testing.assert_allclose(small, large, atol=0.01)
    np.testing.assert_allclose(small_values / 1e-3, large_values / 1e3, rtol=0.01, atol=0.01)


def test_the_reward_scale_would_matter_without_the_return_normaliser():
    small, large = (
        policy_and_values(10, "ppo", {"scale": scale}, lr=0.003, normalize_returns=False)[0]
        for scale in (1e-3, 1e3)
    )
    assert np.abs(small - large).max() > 0.1


@pytest.mark.parametrize("lr", [1e-3, 0])
def test_cartpole_is_learned_from_the_defaults(lr):
    settings = {"num_envs_per_env_runner": 16, "rollout_fragment_length": 32, "num_epochs": 10}
    with trained(30, lr=lr, fcnet_hiddens=[64, 64], **settings) as algorithm:
        score = algorithm.train()["env_runners"]["episode_return_mean"]
    assert score > 70 if lr else score < 30


def test_a_gate_held_constant_is_reported_as_such():
    with trained(0, gate="constant", gate_constant=0.25) as algorithm:
        assert algorithm.train()["learners"]["default_policy"]["gate_mean"] == 0.25


def test_schedules_follow_the_env_steps():
    with trained(0, lr=[[0, 0.004], ["50%", 0.002], ["100%", 0]], steps=128) as algorithm:
        rates = [algorithm.train()["learners"]["default_policy"]["lr"] for _ in range(6)]
    assert rates == pytest.approx([0.004, 0.003, 0.002, 0.001, 0, 0])


@pytest.mark.parametrize(
    "change",
    [
        {"gamma": 0.5},
        {"lr": 0.02},
        {"optimizer": "rmsprop"},
        {"num_epochs": 3},
        {"minibatch_size": 8},
        {"clip_param": 0.001},
        {"entropy_coeff": 0.5},
        {"vf_loss_coeff": 2},
        {"grad_clip": None},
        {"normalize_advantages": False},
        {"normalize_observations": False},
        {"normalize_returns": False},
        {"fcnet_activation": "elu"},
        {"log_std_init": -1},
        {"sde_sample_freq": 2},
        {"lambda_fast": 0.1},
        {"lambda_slow": 0.1},
        {"ensemble_size": 2},
        {"ugtc_hiddens": [8]},
        {"gate_sharpness": 1},
        {"gate_momentum": 0.1},
        {"split_ensemble": True},
        {"gate": "constant"},
        {"gate": "shuffled"},
        {"gate": "inverted"},
    ],
    ids=str,
)
def test_no_setting_is_accepted_and_ignored(change):
    def actor(**settings):
        state = weights_after(3, env=Follow, use_sde=True, **settings)
        return {name: array for name, array in state.items() if name.startswith("actor")}

    assert not same(actor(**change), actor())
