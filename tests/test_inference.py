"""Asking a trained policy for actions, as scripts written for RLlib do."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import same, trained, weights
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule
from ray.rllib.core.rl_module.rl_module import RLModule

from rllib_ugtc import InputError
from rllib_ugtc.rllib.module import module_spec
from rllib_ugtc.settings.resolve import resolve

OBSERVATIONS = spaces.Box(-5, 5, (3,))
BOX = spaces.Box(np.float32([[-2, 0]]), np.float32([[2, 10]]))
DRAWS = 4000


@pytest.mark.parametrize(
    ("actions", "settings"),
    [
        (spaces.Discrete(3), {}),
        (spaces.Discrete(3, start=-1), {}),
        (spaces.MultiDiscrete([2, 4], start=[5, 0]), {}),
        (spaces.MultiBinary(2), {}),
        (BOX, {"log_std_init": -1}),
        (BOX, {"use_sde": True, "log_std_init": -2}),
        (BOX, {"method": "sac", "num_steps_sampled_before_learning_starts": 0}),
        (BOX, {"method": "td3", "num_steps_sampled_before_learning_starts": 0}),
    ],
    ids=str,
)
def test_the_distribution_from_action_dist_inputs_is_the_policys_own(actions, settings):
    module = module_spec(resolve({"fcnet_hiddens": 8} | settings), OBSERVATIONS, actions).build()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for parameter in module.model.actor.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
        various = {"obs": torch.randn(20, 3)}
        out = module.forward_inference(various)
        kind = module.get_inference_action_dist_cls()
        likeliest = kind.from_logits(out["action_dist_inputs"]).to_deterministic().sample()
        torch.testing.assert_close(likeliest, out["actions"])

        out = module.forward_exploration({"obs": various["obs"][:1].expand(DRAWS, 3)})
        distribution = module.get_exploration_action_dist_cls().from_logits(
            out["action_dist_inputs"]
        )
        drawn = distribution.sample()
    assert all(actions.contains(action) for action in drawn[:50].numpy())
    own, drawn_ = out["actions"].float(), drawn.float()
    assert ((drawn_.mean(0) - own.mean(0)).abs() <= 0.1 * own.std(0)).all()
    torch.testing.assert_close(drawn_.std(0), own.std(0), rtol=0.15, atol=0)
    logp = distribution.logp(drawn)
    assert logp.shape == (DRAWS,)
    assert logp.isfinite().all()
    if isinstance(actions, spaces.Discrete):
        assert abs(logp[0].exp() - (own == drawn[0]).float().mean()) < 0.03


def test_rllib_loads_the_module_from_its_usual_place_in_a_checkpoint(tmp_path):
    def creator(config):
        return gym.make("CartPole-v1")

    with trained(1, env=creator, env_config={"api_token": "not-to-be-saved"}) as algorithm:
        algorithm.save_to_path(tmp_path)
        expected = weights(algorithm)
    folder = tmp_path / "learner_group" / "learner" / "rl_module"
    assert same(RLModule.from_checkpoint(folder / "default_policy").get_state(), expected)
    assert same(MultiRLModule.from_checkpoint(folder)["default_policy"].get_state(), expected)
    assert not any(b"not-to-be-saved" in file.read_bytes() for file in folder.rglob("*.*"))


def test_the_old_stacks_calls_act_or_point_to_load_agent():
    observation = np.float32([1, 0, 0.5])
    with trained(0, env="Pendulum-v1") as algorithm:
        action = algorithm.compute_single_action(observation, explore=False, prev_reward=1.0)
        assert action == algorithm.agent().act(observation)
        assert algorithm.compute_single_action(observation) != action
        assert algorithm.compute_actions({"a": observation}, explore=False) == {"a": action}
        with pytest.raises(InputError, match="load_agent"):
            algorithm.get_policy()
        with pytest.raises(InputError, match=r"full_fetch.*load_agent"):
            algorithm.compute_single_action(observation, full_fetch=True)
