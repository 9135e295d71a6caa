"""Tasks stepped for all envs at once, against Gymnasium's own envs stepped in turn."""

from collections import Counter
from contextlib import closing
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from helpers import running, same, small_config, trained, weights

from rllib_ugtc.envs.batches import EnvList
from rllib_ugtc.envs.lockstep import Lockstep
from rllib_ugtc.envs.source import EnvSource

COUNT = 6


def compare(task, steps, tamper=None):
    source, rng, seen = EnvSource.find(task, {}), np.random.default_rng(0), Counter()
    with closing(source.batch(COUNT)) as batch, closing(EnvList(source.several(COUNT))) as plain:
        assert isinstance(batch, Lockstep)
        if tamper:
            tamper(plain.envs[-1].unwrapped)
        seeds, space = list(range(3, 3 + COUNT)), batch.single_action_space
        expected = plain.reset(seed=seeds)[0]
        np.testing.assert_allclose(batch.reset(seed=seeds)[0], expected, atol=1e-6)
        for _ in range(steps):
            if task == "Acrobot-v1":  # half of them swing up, and the rest idle
                actions = np.where(np.arange(COUNT) % 2, 2 * (np.array(expected)[:, 5] > 0), 1)
            else:
                actions = rng.uniform(-1, 1, (COUNT, *space.shape)).astype(space.dtype)
            found, (expected, *outcomes, _) = batch.step(actions), plain.step(actions)
            np.testing.assert_allclose(found[0], expected, atol=1e-5)
            np.testing.assert_allclose(found[1], outcomes[0], atol=1e-6)
            np.testing.assert_array_equal(found[2:4], outcomes[1:])
            seen.update(terminated=found[2].sum(), truncated=found[3].sum())
            if (ended := found[2] | found[3]).any():
                expected = plain.reset(options={"reset_mask": ended})[0]
                starts = batch.reset(options={"reset_mask": ended})[0]
                np.testing.assert_allclose(starts, expected, atol=1e-5)
    return {name for name, count in seen.items() if count}


@pytest.mark.parametrize(
    ("task", "steps", "endings"),
    [
        ("Acrobot-v1", 520, {"terminated", "truncated"}),
        ("HalfCheetah-v5", 1020, {"truncated"}),
        ("Hopper-v5", 300, {"terminated"}),
        ("Walker2d-v5", 300, {"terminated"}),
    ],
)
def test_episodes_are_gymnasiums(task, steps, endings):
    assert compare(task, steps) == endings


@pytest.mark.parametrize(
    ("task", "name", "value"),
    [("Acrobot-v1", "LINK_MASS_2", 1.01), ("Hopper-v5", "_ctrl_cost_weight", 2e-3)],
)
def test_the_comparison_notices_another_task(task, name, value):
    with pytest.raises(AssertionError, match="Not equal"):
        compare(task, 20, lambda env: setattr(env, name, value))


def test_a_task_with_other_arguments_gets_gymnasiums_own_envs():
    spec, changed = gym.spec("Hopper-v5"), {"terminate_when_unhealthy": False}
    for source in (EnvSource("", spec, changed), EnvSource("", replace(spec, kwargs=changed))):
        with closing(source.batch(COUNT)) as batch:
            assert type(batch) is EnvList


def test_acrobots_resume_in_mid_episode():
    settings = {"num_envs_per_env_runner": COUNT, "rollout_fragment_length": 300}
    with trained(1, "ppo", "Acrobot-v1", **settings) as first:
        saved = first.snapshot()
        first.train()
    with running(small_config("ppo", "Acrobot-v1", **settings).build_algo()) as second:
        second.restore_snapshot(saved)
        second.train()
    assert same(weights(first), weights(second))
