"""`UGTCModule`, as someone with a training loop of their own uses it."""

import copy

import numpy as np
import pytest
import torch
from helpers import loop_ugtc
from torch.testing import assert_close

from rllib_ugtc import UGTCModule


@pytest.fixture
def plugin():
    torch.manual_seed(0)
    return UGTCModule(obs_dim=3)


def rollout(length=20, envs=4, seed=0):
    rng = np.random.default_rng(seed)
    states = rng.normal(size=(length + 1, envs, 3))
    dones = rng.random((length, envs)) < 0.3
    return {
        "obs": states[:-1],
        "next_obs": np.where(dones[..., None], rng.normal(size=(length, envs, 3)), states[1:]),
        "rewards": rng.normal(size=(length, envs)),
        "dones": dones,
        "truncated": dones & (rng.random((length, envs)) < 0.5),
    }


@torch.no_grad()
def oracle(plugin, obs, next_obs, rewards, dones, truncated, gamma=0.99):
    values = plugin(obs), plugin(next_obs)
    return loop_ugtc(rewards, *values, dones & ~truncated, truncated, gamma)[0]


@pytest.mark.parametrize("length", [1, 20])
@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, np.ndarray.tolist])
def test_advantages_equal_a_plain_loop_unnormalised(plugin, convert, length):
    data = rollout(length)
    found = plugin.compute_advantages(**{k: convert(v) for k, v in data.items()}, gamma=0.9)
    assert not found.requires_grad
    np.testing.assert_allclose(found, oracle(plugin, **data, gamma=0.9), atol=1e-4)


def test_without_truncated_every_done_is_terminal(plugin):
    data = rollout()
    cut = data.pop("truncated")
    found = plugin.compute_advantages(**data)
    np.testing.assert_allclose(found, oracle(plugin, **data, truncated=cut & False), atol=1e-4)
    assert np.abs(found.numpy() - oracle(plugin, **data, truncated=cut)).max() > 0.1


def test_dones_may_leave_out_the_truncations(plugin):
    data = rollout()
    found = plugin.compute_advantages(**data | {"dones": data["dones"] & ~data["truncated"]})
    np.testing.assert_allclose(found, oracle(plugin, **data), atol=1e-4)


def test_one_env_needs_no_env_axis(plugin):
    data = rollout(envs=1)
    found = plugin.compute_advantages(**{name: column[:, 0] for name, column in data.items()})
    np.testing.assert_allclose(found, oracle(plugin, **data)[:, 0], atol=1e-4)


def test_only_training_mode_moves_the_gate(plugin):
    plugin.compute_advantages(**rollout())
    before, calm = plugin.critics.typical_disagreement.item(), rollout()
    calm["obs"] = 0.1 * calm["obs"]
    plugin.eval().compute_advantages(**calm)
    assert plugin.critics.typical_disagreement == before
    plugin.train().compute_advantages(**calm)
    assert plugin.critics.typical_disagreement < before


@pytest.mark.parametrize(("cut", "value"), [(True, 5), (False, 1)])
@pytest.mark.parametrize("own_loss", [False, True])
def test_training_learns_the_value_under_a_time_limit(own_loss, cut, value):
    torch.manual_seed(0)
    plugin, obs, ones = UGTCModule(1, lr=0.02, ugtc_hiddens=(8,)), np.ones((4, 1)), np.ones(4)
    optimizer = torch.optim.Adam(plugin.parameters(), 0.02)
    for _ in range(200):
        plugin.compute_advantages(obs, obs, ones, ones, 0.8, truncated=ones * cut)
        if own_loss:
            optimizer.zero_grad()
            plugin.critic_loss().backward()
            optimizer.step()
        else:
            plugin.update(epochs=1)
    assert plugin(obs[0]).tolist() == pytest.approx([value] * 4, abs=0.15)


def test_a_minibatchs_indices_follow_the_flattened_rewards(plugin):
    data = rollout()
    plugin.compute_advantages(**data)
    errors = plugin(data["obs"]) - plugin.estimate.targets
    expected = errors[:, [1, 7], [2, 0]].square().mean(1).sum()
    assert_close(plugin.critic_loss(np.array([1 * 4 + 2, 7 * 4 + 0])), expected)


def test_the_caller_may_refill_its_buffer(plugin):
    data = {name: torch.tensor(column).float() for name, column in rollout().items()}
    plugin.compute_advantages(**data)
    before = plugin.critic_loss()
    data["obs"].zero_()
    assert plugin.critic_loss() == before


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_rollout_gathered_without_gradients_can_be_learned_from(plugin, context):
    with context():
        plugin.compute_advantages(**rollout())
    plugin.critic_loss().backward()
    assert all(parameter.grad.any() for parameter in plugin.parameters())


def test_the_state_dict_and_a_copy_carry_the_weights_and_the_gate(plugin):
    plugin.compute_advantages(**rollout())
    plugin.update()
    loaded, copied, later = UGTCModule(3), copy.deepcopy(plugin), rollout(seed=1)
    loaded.load_state_dict(plugin.state_dict())
    expected = plugin.compute_advantages(**later)
    plugin.update()
    assert torch.equal(loaded.compute_advantages(**later), expected)
    assert torch.equal(copied.compute_advantages(**later), expected)


def test_float64_is_kept(plugin):
    found = plugin.double().compute_advantages(**rollout())
    assert found.dtype == torch.float64
    np.testing.assert_allclose(found, oracle(plugin, **rollout()), atol=1e-6)


@pytest.mark.parametrize("name", ["obs", "next_obs", "dones", "truncated"])
def test_a_wrong_shape_is_named(plugin, name):
    data = rollout()
    with pytest.raises(ValueError, match=rf"^{name} has shape \[19, "):
        plugin.compute_advantages(**data | {name: data[name][1:]})


@pytest.mark.parametrize("name", ["obs", "next_obs", "rewards"])
def test_nan_is_named_and_leaves_the_gate_alone(plugin, name):
    data = rollout()
    data[name][3] = np.nan
    with pytest.raises(ValueError, match=f"^{name} holds NaN"):
        plugin.compute_advantages(**data)
    assert plugin.critics.typical_disagreement == 0


@pytest.mark.parametrize(
    "setting",
    [
        {"ensemble_size": 1},
        {"gate": "shufled"},
        {"lambda_slow": 99},
        {"activation": "gelu"},
        {"lambda_fats": 0.8},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_bad_setting_is_refused_by_name(setting):
    with pytest.raises((ValueError, TypeError), match=next(iter(setting))):
        UGTCModule(3, **setting)


def test_a_discount_beyond_one_is_refused(plugin):
    with pytest.raises(ValueError, match="gamma"):
        plugin.compute_advantages(**rollout(), gamma=99)


def test_training_needs_a_rollout(plugin):
    with pytest.raises(RuntimeError, match="compute_advantages"):
        plugin.update()
