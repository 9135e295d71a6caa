"""Every kind of observation and action, from the env to a loaded agent."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from helpers import trained
from toy_envs import AnySpaces, box, unit_box

from rllib_ugtc import InputError, load_agent
from rllib_ugtc.envs.spaces import ActionCodec, ObservationCodec, describe

assert_close = partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5)

OBSERVATIONS = {
    "Box": unit_box(3),
    "float64": spaces.Box(-np.inf, np.inf, (2,), np.float64),
    "matrix": spaces.Box(0, 1, (2, 3)),
    "scalar": spaces.Box(0, 1, ()),
    "integer Box": spaces.Box(0, 255, (4,), np.uint8),
    "Discrete": spaces.Discrete(5, start=-2),
    "MultiDiscrete": spaces.MultiDiscrete([[2, 3], [4, 1]], start=[[0, 5], [-1, 0]]),
    "MultiBinary": spaces.MultiBinary([2, 2]),
    "Tuple": spaces.Tuple([spaces.Discrete(3), unit_box(2)]),
    "Dict": spaces.Dict(
        z=spaces.Dict(b=unit_box(1), a=spaces.Tuple([spaces.MultiBinary(2)])), a=spaces.Discrete(2)
    ),
}
ACTIONS = {
    "Discrete": spaces.Discrete(3, start=-1),
    "MultiDiscrete": spaces.MultiDiscrete([2, 5], start=[10, -2]),
    "MultiDiscrete matrix": spaces.MultiDiscrete([[2, 3], [4, 1]]),
    "MultiBinary": spaces.MultiBinary(3),
    "asymmetric": box([0.1, -30], [0.7, -10]),
    "float64": box([0.1, -3], [0.7, 5], dtype=np.float64),
    "matrix": spaces.Box(0, 2, (2, 2)),
    "scalar": spaces.Box(1, 3, ()),
    "unbounded": box([-np.inf, 0], [np.inf, np.inf]),
    "fixed": box([1, 0], [1, 2]),
}


def samples(space, count=5):
    space.seed(0)
    each = [space.sample() for _ in range(count)]
    return each, concatenate(space, each, create_empty_array(space, count))


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_observations_are_flattened_as_gymnasium_flattens_them(name):
    space = OBSERVATIONS[name]
    codec, (each, batch) = ObservationCodec(describe(space)), samples(space)
    expected = np.array([spaces.flatten(space, one) for one in each], codec.dtype)
    np.testing.assert_array_equal(codec.encode(each), expected, strict=True)
    np.testing.assert_array_equal(codec.encode(batch), expected, strict=True)


@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        *(pytest.param(s, ACTIONS["asymmetric"], id=f"{n} in") for n, s in OBSERVATIONS.items()),
        *(pytest.param(OBSERVATIONS["Box"], s, id=f"{n} out") for n, s in ACTIONS.items()),
    ],
)
def test_a_loaded_agent_acts_as_the_trained_one_did(observations, actions, tmp_path):
    config = {"observations": observations, "actions": actions}
    each, batch = samples(observations)
    with trained(2, env=AnySpaces, env_config=config, lr=0.02) as algorithm:
        assert algorithm.evaluate()["env_runners"]["episode_len_mean"] == 3
        module, agent = algorithm.get_module(), load_agent(algorithm.save_to_path(tmp_path))
    expected = module.forward_inference({"obs": batch})["actions"].numpy()
    assert_close(agent.act(batch), expected, strict=True)
    assert_close([agent.act(one) for one in each], expected)
    assert_close(agent.value(batch), module.compute_values({"obs": batch}))

    torch.manual_seed(0)
    drawn = [agent.act(batch, explore=True), module.forward_exploration({"obs": batch})["actions"]]
    for group in map(np.asarray, (expected, *drawn)):
        assert all(np.asarray(a) in actions for a in iterate(batch_space(actions, 5), group))
    assert not any(np.array_equal(group, expected) for group in drawn)


def test_the_policys_plus_and_minus_one_are_the_bounds():
    codec = ActionCodec(describe(box([2, -30], [10, -10])))
    decoded = codec.decode(np.array([[-1, -1], [0, 0.5], [1, 1], [9, -9]], np.float32))
    assert decoded.tolist() == [[2, -30], [6, -15], [10, -10], [10, -30]]


@pytest.mark.parametrize("bounds", [(5, np.inf), (-np.inf, -5)])
def test_a_new_policy_explores_an_action_that_is_bounded_on_one_side(bounds):
    codec = ActionCodec(describe(spaces.Box(*bounds, (1,))))
    noise = np.random.default_rng(0).normal(size=(100, 1)).astype(np.float32)
    assert len(np.unique(codec.decode(noise))) > 30


def test_the_env_gets_the_action_that_the_agent_would_give():
    taken = []

    class Recorded(AnySpaces):
        def step(self, action):
            taken.append(action.copy())
            return super().step(action)

    settings = {"num_envs_per_env_runner": 1, "log_std_init": -20, "lr": 0}
    with trained(
        1, env=Recorded, env_config={"actions": ACTIONS["asymmetric"]}, **settings
    ) as algo:
        seen = algo.env_runner.sample().observations[:-1, 0].numpy()
        np.testing.assert_allclose(taken[-8:], algo.get_module().agent.act(seen), rtol=1e-6)


def test_only_box_observations_are_standardised_and_outliers_are_bounded():
    with trained(2, env=AnySpaces, env_config={"observations": OBSERVATIONS["Tuple"]}) as algo:
        inputs = algo.get_module().model.inputs(torch.tensor([[0, 1, 0, 1e6, -1e6]]))
    *hot, high, low = inputs.flatten().tolist()
    assert hot == [0, 1, 0] and 5 < high < 30 and -30 < low < -5


@pytest.mark.parametrize(
    ("side", "space", "named"),
    [
        ("observations", spaces.Box(0, 255, (84, 84, 3), np.uint8), "image"),
        ("observations", spaces.Dict(camera=spaces.Box(0, 1, (3, 32, 32))), "image"),
        ("observations", spaces.Text(5), "Text"),
        ("observations", spaces.Sequence(unit_box(1)), "Sequence"),
        ("observations", spaces.Discrete(10**9), "one-hot"),
        ("actions", spaces.Dict(a=unit_box(1)), "Dict actions"),
        ("actions", spaces.Box(0, 5, (2,), np.int64), "integer Box"),
    ],
)
def test_an_unsupported_space_is_refused_by_name(side, space, named):
    with (
        pytest.raises(InputError, match=named),
        trained(0, env=AnySpaces, env_config={side: space}),
    ):
        pass


@pytest.mark.parametrize(
    ("name", "observation", "named"),
    [
        ("Box", np.zeros(4), r"shape \(4,\), but its space has \(3,\)"),
        ("Box", [0, np.nan, 0], "NaN"),
        ("Discrete", 3, "outside its space"),
        ("Discrete", -3, "outside its space"),
        ("Tuple", (0, np.zeros(3)), r"observation\[1\]"),
        ("Box", (np.zeros(3), {}), "observation"),  # the whole result of `env.reset()`
    ],
)
def test_an_agent_refuses_a_wrong_observation(name, observation, named):
    with trained(0, env=AnySpaces, env_config={"observations": OBSERVATIONS[name]}) as algorithm:
        agent = algorithm.get_module().agent
    with pytest.raises(ValueError, match=named):
        agent.act(observation)
