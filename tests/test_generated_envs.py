"""Any env, over spaces, dtypes, scales, rewards and ends, trains or exits 2 naming the cause."""

import copy
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import sets, ugtc
from hypothesis import event, given, settings
from hypothesis import strategies as st

from rllib_ugtc import load_agent
from rllib_ugtc.runs import folder

CUT = 7  # evaluation's limit, for episodes that never end

shapes = st.sampled_from([(), (1,), (3,), (2, 2)])


@st.composite
def float_boxes(draw):
    dtype = draw(st.sampled_from([np.float16, np.float32, np.float64]))
    scales = {np.float16: [1, 100], np.float32: [1e-6, 1, 1e6], np.float64: [1e-12, 1, 1e18]}
    scale = draw(st.sampled_from(scales[dtype]))
    low, high = draw(st.sampled_from([(-1, 1), (5, 6), (0, np.inf), (-np.inf, np.inf), (2, 2)]))
    return spaces.Box(low * scale, high * scale, draw(shapes), dtype)


integer_boxes = st.builds(
    spaces.Box, st.just(0), st.just(100), shapes, st.sampled_from([np.uint8, np.int32, np.int64])
)
discrete = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-2, 2)),
    st.builds(spaces.MultiDiscrete, st.sampled_from([[2], [3, 1], [[2, 2], [3, 4]]])),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 3, [2, 2]])),
)
observation_spaces = st.recursive(
    float_boxes() | integer_boxes | discrete,
    lambda parts: (
        st.lists(parts, min_size=1, max_size=2).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from(["a", "b", "a.b"]), parts, min_size=1).map(spaces.Dict)
    ),
    max_leaves=3,
)
NUMBERS = {
    "float": float,
    "float32": np.float32,
    "0-d array": np.array,
    "array": lambda x: np.array([x]),
    "list": lambda x: [x],
    "tensor": torch.tensor,
}
FLAGS = [bool, np.bool_, int, lambda flag: np.array([flag])]
# Each fault, with what the message must say.
FAULTS = {
    "text observations": "Text spaces",
    "dict actions": "Dict actions",
    "two rewards": "reward=",
    "no observation": "observation",
    "four results": "terminated, truncated, info",
}


@dataclass
class Recipe:
    observations: spaces.Space
    actions: spaces.Space
    reward: float
    reward_forms: list[str]
    flag: object
    ending: str
    length: int
    fault: str | None


recipes = st.builds(
    Recipe,
    observation_spaces,
    float_boxes() | discrete,
    st.sampled_from([1.0, -1e-9, 0.0, 1e9]),
    st.lists(st.sampled_from(list(NUMBERS)), min_size=1, max_size=2),
    st.sampled_from(FLAGS),
    st.sampled_from(["terminated", "truncated", "both", "never"]),
    st.sampled_from([1, 3, CUT]),
    st.sampled_from([None] * 15 + list(FAULTS)),
)


class Generated(gym.Env):
    recipe: Recipe

    def __init__(self):
        recipe = self.recipe
        self.observation_space, self.action_space = copy.deepcopy(
            (recipe.observations, recipe.actions)
        )
        if recipe.fault == "text observations":
            self.observation_space = spaces.Text(3)
        if recipe.fault == "dict actions":
            self.action_space = spaces.Dict(only=self.action_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        recipe = self.recipe
        assert self.action_space.contains(action)
        self.time += 1
        form = NUMBERS[recipe.reward_forms[self.np_random.integers(len(recipe.reward_forms))]]
        over = self.time == recipe.length
        result = (
            None if recipe.fault == "no observation" else self.observation_space.sample(),
            [1, 2] if recipe.fault == "two rewards" else form(recipe.reward),
            recipe.flag(over and recipe.ending in ("terminated", "both")),
            recipe.flag(over and recipe.ending in ("truncated", "both")),
            {},
        )
        return result[:4] if recipe.fault == "four results" else result


def cause_of_refusal(recipe, method):
    if recipe.fault in ("text observations", "dict actions"):
        return FAULTS[recipe.fault]
    bounded = isinstance(recipe.actions, spaces.Box) and recipe.actions.is_bounded()
    if method.endswith(("sac", "td3")) and not bounded:
        return "needs Box actions with finite bounds"
    return FAULTS.get(recipe.fault)


@settings(max_examples=60)
@given(recipes, st.sampled_from(["ppo", "ugtc-ppo", "lt-a2c", "ppo", "sac", "td3"]))
def test_it_trains_and_is_scored_truly_or_exits_2_with_the_cause(recipe, method):
    Generated.recipe = recipe
    small = {"steps": 64, "evaluation_max_episode_steps": CUT, "evaluation_duration": 2}
    small |= {"evaluation_interval": 0, "minibatch_size": 16}
    if method in ("sac", "td3"):
        small |= {"num_steps_sampled_before_learning_starts": 16, "updates_per_step": 0.1}
    else:
        small |= {"num_epochs": 1}
    with tempfile.TemporaryDirectory() as run, mock.patch.object(folder, "draw_curve"):
        outcome = ugtc("train", method, f"{__name__}:Generated", "--out", run, *sets(**small))
        event(f"exit {outcome.status}")
        if cause := cause_of_refusal(recipe, method):
            assert (outcome.status, cause in outcome.err) == (2, True), outcome.err
            return
        assert outcome.status == 0, outcome.err
        summary = json.loads((Path(run) / "summary.json").read_text())
        agent = load_agent(run)
    length = CUT if recipe.ending == "never" else recipe.length
    assert summary["eval_return_mean"] == pytest.approx(length * recipe.reward, rel=1e-6, abs=0)
    recipe.observations.seed(0)
    observation = recipe.observations.sample()
    assert recipe.actions.contains(agent.act(observation))
    assert np.isfinite(agent.value(observation))
