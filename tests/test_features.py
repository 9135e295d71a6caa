"""What differs in an observation still differs when the network sees it."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from helpers import trained
from toy_envs import AnySpaces, unit_box

from rllib_ugtc.agent.export import export
from rllib_ugtc.core.networks.normalizer import ObservationNormalizer

EITHER = np.arange(4000) % 7 < 3
NOISE = np.random.default_rng(0).normal(size=4000)
RARE = np.isin(np.arange(4000), [500, 2500]) + 2.0 * np.isin(np.arange(4000), [1500, 3500])
# A feature's history, and two values of it that must stay apart.
FEATURES = {
    "rare": (RARE, (1, 2)),
    "rare, over noise": (RARE + NOISE / 100, (1, 2)),
    "tiny": (1e-12 * EITHER, (0, 1e-12)),
    "offset": (1.7e9 + 30 * EITHER, (1.7e9, 1.7e9 + 30)),
    "beside a glitch": (np.where(np.arange(4000) % 1000 == 9, 1e9, NOISE), (0, 1)),
}


def fitted(history, outliers):
    normalizer = ObservationNormalizer(torch.tensor([True]), outliers)
    for batch in torch.tensor(history)[:, None].split(500):
        normalizer.update(batch)
    return normalizer


@pytest.mark.parametrize("outliers", ["compress", "clip"])
@pytest.mark.parametrize("name", FEATURES)
def test_two_values_stay_apart_and_within_reach(name, outliers):
    history, pair = FEATURES[name]
    first, second = fitted(history, outliers)(torch.tensor(pair, dtype=torch.float64)[:, None])
    assert (second - first > 0.4) == (outliers == "compress")
    assert max(abs(first), abs(second)) < 12


def test_ordinary_data_is_plainly_standardised_and_no_value_is_huge():
    normalizer = fitted(3 + 2 * NOISE, "compress")
    seen = normalizer(torch.tensor(3 + 2 * NOISE)[:, None])[:, 0]
    np.testing.assert_allclose(seen, (NOISE - NOISE.mean()) / NOISE.std(), atol=1e-5)
    assert fitted(1e-30 * NOISE, "compress")(torch.tensor([[1e19]])) < 50


class Clock(gym.Env):
    """A timestamp's last digits say which way to push. It declares float32, and gives float64."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), unit_box(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.choice([-1, 1])
        return np.array([1.7e9 + 15 * self.side]), {}

    def step(self, action):
        return np.array([1.7e9]), float(action[0] * self.side), True, False, {}


@pytest.mark.parametrize("method", ["lt-ppo", "td3"])
def test_an_offset_feature_is_learned_from_and_exported(method, tmp_path):
    replay = {
        "num_steps_sampled_before_learning_starts": 64,
        "minibatch_size": 32,
        "updates_per_step": 0.5,
    }
    with trained(30, method, Clock, lr=0.01, **(replay if method == "td3" else {})) as algorithm:
        agent = algorithm.agent()
    times = 1.7e9 + np.array([[-15.0], [15.0]])
    assert (agent.act(times) * [[-1], [1]] > 0.5).all()
    export(agent, tmp_path / "a.onnx")
    (actions,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"observation": times})
    np.testing.assert_allclose(actions, agent.act(times), atol=1e-5)


def test_a_dotted_key_beside_a_nested_one_exports(tmp_path):
    space = spaces.Dict({"a.b": unit_box(1), "a": spaces.Dict(b=unit_box(2))})
    with trained(
        1, "ppo", AnySpaces, env_config={"observations": space, "actions": unit_box(1)}
    ) as algorithm:
        agent = algorithm.agent()
    assert export(agent, tmp_path / "a.onnx")[0] == ["observation.a.b", "observation.'a.b'"]
    nested, dotted = np.float32([[0.1, 0.2]]), np.float32([[0.7]])
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    (actions,) = session.run(None, {"observation.a.b": nested, "observation.'a.b'": dotted})
    np.testing.assert_allclose(actions, agent.act({"a.b": dotted, "a": {"b": nested}}), atol=1e-6)
