"""The batched PyBullet tasks against `pybullet_envs_gymnasium`, stepped one env at a time."""

import subprocess
import sys
from collections import Counter
from contextlib import closing, suppress

import gymnasium
import numpy as np
import psutil
import pybullet
import pybullet_envs_gymnasium  # noqa: F401
import pytest
from gymnasium.vector import AutoresetMode
from helpers import python, trained, weights

from rllib_ugtc.envs.bullet.tasks import BULLET_TASKS, make_bullet
from rllib_ugtc.errors import EnvError

TASKS = sorted(BULLET_TASKS)
CHEETAH, HOPPER, REACHER, WALKER = TASKS
# Starts at which Hopper or Walker2D can pick up a contact point of the episode before.
SENSITIVE_SEEDS = [156, 297, 366, 425, 743]


def make_reference(task):
    env = gymnasium.make(task, disable_env_checker=True)
    env.reset()
    return env


def assert_same_observations(actual, expected):
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)


def compare(task, action_scales, steps, *, restart=True, tamper=None):
    """Step a batch and the references together, one env for each scale, and count what happened."""
    count = len(action_scales)
    rng = np.random.default_rng(0)
    references = [make_reference(task) for _ in range(count)]
    if tamper:
        tamper(references[-1].unwrapped)
    seen = Counter()
    with closing(make_bullet(task, count)) as batch:
        seeds = [7 + 3 * index for index in range(count)]
        expected = [env.reset(seed=seed)[0] for env, seed in zip(references, seeds, strict=True)]
        assert_same_observations(batch.reset(seed=seeds)[0], expected)
        for _ in range(steps):
            actions = (rng.normal(size=batch.action_space.shape).T * action_scales).T.astype("f4")
            observations, rewards, terminated, truncated, _ = batch.step(actions)
            results = [env.step(action) for env, action in zip(references, actions, strict=True)]
            expected, *outcomes, _ = map(np.array, zip(*results, strict=True))
            assert_same_observations(observations, expected)
            assert rewards.dtype == np.float64
            np.testing.assert_allclose(rewards, outcomes[0], rtol=1e-6, atol=1e-5)
            np.testing.assert_array_equal([terminated, truncated], outcomes[1:])
            seen.update(terminated=terminated.sum(), truncated=truncated.sum())
            seen.update(upside_down=(observations[:, 2] == -1).sum())

            mask = terminated | truncated
            mask[0] |= rng.random() < 0.01
            if restart and mask.any():
                for index in np.flatnonzero(mask):
                    expected[index] = references[index].reset()[0]
                assert_same_observations(batch.reset(options={"reset_mask": mask})[0], expected)
    for env in references:
        env.close()
    return seen


def rollout(batch, seed, steps, scale):
    rng = np.random.default_rng(seed)
    batch.reset(seed=[seed])
    actions = (rng.normal(size=(steps, *batch.action_space.shape)) * scale).astype("f4")
    return np.array([np.append(*batch.step(action)[:2]) for action in actions])


@pytest.mark.parametrize(
    ("task", "steps", "ending"),
    [
        (CHEETAH, 1020, "truncated"),
        (HOPPER, 400, "terminated"),
        (REACHER, 320, "truncated"),
        (WALKER, 400, "terminated"),
    ],
)
def test_episodes_match_the_reference_across_masked_resets(task, steps, ending):
    assert compare(task, [0.5, 0.05, 2.0], steps)[ending] >= 2


@pytest.mark.parametrize("task", [HOPPER, WALKER])
def test_a_fallen_robot_matches_the_reference_up_to_the_time_limit(task):
    seen = compare(task, [1.0], 1000, restart=False)
    assert seen["truncated"] == 1
    assert seen["upside_down"] > 0


@pytest.mark.parametrize("task", TASKS)
def test_the_comparison_notices_a_slight_change_of_physics(task):
    def add_damping(env):
        joint = env.robot.ordered_joints[0]
        env._p.changeDynamics(joint.bodies[joint.bodyIndex], joint.jointIndex, jointDamping=1e-3)

    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        compare(task, [0.5], 50, tamper=add_damping)


def test_the_comparison_notices_a_slight_change_of_reward():
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        compare(WALKER, [0.5], 5, tamper=lambda env: setattr(env, "stall_torque_cost", -0.101))


def depends_on_the_past(batch, seed):
    fresh = rollout(batch, seed, 8, 0.3)
    for steps, scale in [(1, 0.0), (1, 0.1), (3, 0.1), (100, 1.0)]:
        rollout(batch, seed, steps, scale)
        if not np.array_equal(rollout(batch, seed, 8, 0.3), fresh):
            return True
    return False


@pytest.mark.parametrize("task", TASKS)
def test_a_seeded_episode_does_not_depend_on_the_past(task):
    with closing(make_bullet(task, 1)) as batch:
        assert not any(depends_on_the_past(batch, seed) for seed in SENSITIVE_SEEDS)


@pytest.mark.parametrize("task", [HOPPER, WALKER])
def test_the_past_would_show_if_contact_points_were_kept(task, monkeypatch):
    with closing(make_bullet(task, 1)) as batch:
        monkeypatch.setattr(batch, "_forget", lambda index: None)
        assert any(depends_on_the_past(batch, seed) for seed in SENSITIVE_SEEDS)


def test_a_masked_reset_seeds_only_the_masked_envs():
    with closing(make_bullet(HOPPER, 2)) as batch:
        first, _ = batch.reset(seed=[4, 5])
        second, _ = batch.reset()
        np.testing.assert_array_equal(batch.reset(seed=4)[0], first)
        mixed, _ = batch.reset(seed=[5, 0], options={"reset_mask": np.array([True, False])})
        np.testing.assert_array_equal(mixed, [first[1], first[1]])
        np.testing.assert_array_equal(batch.reset()[0], [second[1], second[1]])


@pytest.mark.parametrize("task", TASKS)
def test_spaces_are_the_references_and_results_stay_as_returned(task):
    with closing(make_bullet(task, 2)) as batch, gymnasium.make(task) as reference:
        assert batch.metadata["autoreset_mode"] is AutoresetMode.DISABLED
        assert batch.single_observation_space == reference.observation_space
        assert batch.single_action_space == reference.action_space
        actions = np.full(batch.action_space.shape, 2, np.float32)
        arrays = [actions, batch.reset(seed=[0, 1])[0]]
        copies = [array.copy() for array in arrays]
        for _ in range(20):
            results = batch.step(actions)[:4]
            arrays += results
            copies += [array.copy() for array in results]
            batch.reset(options={"reset_mask": np.array([True, False])})
        for array, copy in zip(arrays, copies, strict=True):
            np.testing.assert_array_equal(array, copy)


def test_close_disconnects_every_client():
    batch = make_bullet(REACHER, 2)
    clients = list(batch._clients)
    assert all(pybullet.isConnected(client) for client in clients)
    batch.close()
    assert not any(pybullet.isConnected(client) for client in clients)


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="no batched version"):
        make_bullet("AntBulletEnv-v0", 1)
    with pytest.raises(ValueError, match="num_envs=0"):
        make_bullet(REACHER, 0)
    with closing(make_bullet(REACHER, 2)) as batch:
        with pytest.raises(gymnasium.error.ResetNeeded):
            batch.step(np.zeros((2, 2), np.float32))
        with pytest.raises(gymnasium.error.ResetNeeded):
            batch.reset(options={"reset_mask": np.array([True, False])})
        with pytest.raises(ValueError, match="seeds"):
            batch.reset(seed=[0])
        with pytest.raises(ValueError, match="reset_mask"):
            batch.reset(options={"reset_mask": np.array([True])})
        batch.reset(seed=0)
        with pytest.raises(ValueError, match="shape"):
            batch.step(np.zeros(2, np.float32))
        with pytest.raises(ValueError, match="NaN"):
            batch.step(np.full((2, 2), np.nan, np.float32))


def run_python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    return done.stdout, done.stderr


def test_the_batches_print_nothing_and_import_little():
    code = """
import sys
from rllib_ugtc.envs.bullet.tasks import BULLET_TASKS, make_bullet
from rllib_ugtc.errors import EnvError
assert "pybullet" not in sys.modules
print("before")
for task in BULLET_TASKS:
    batch = make_bullet(task, 1)
    batch.reset(seed=0)
    batch.step(batch.action_space.sample())
    batch.reset()
    batch.close()
assert not {"ray", "torch"} & set(sys.modules)
print("after")
"""
    assert run_python(code) == ("before\nafter\n", "")


@pytest.mark.parametrize(("context", "silent"), [("quiet", True), ("nullcontext", False)])
def test_quiet_hides_pybullets_chatter_and_restores_output_after_an_error(context, silent):
    code = f"""
from contextlib import nullcontext, suppress
from rllib_ugtc.envs.quiet import quiet
with suppress(KeyError), {context}():
    import pybullet
    pybullet.connect(pybullet.DIRECT, options="")
    raise KeyError
print("after")
"""
    out, err = run_python(code)
    assert (out == "after\n", err == "") == (silent, silent)


def helpers_of(algorithm):
    return [helper.process for helper in getattr(algorithm.env_runner.env, "helpers", [])]


def test_several_processes_train_exactly_as_one_does_and_end_with_the_run():
    settings, ends = {"num_envs_per_env_runner": 13, "rollout_fragment_length": 40}, []
    for processes in (1, 5):
        with trained(2, "ppo", HOPPER, bullet_processes=processes, **settings) as algorithm:
            helpers = helpers_of(algorithm)
            ends.append((weights(algorithm), algorithm.progress.returns))
    assert len(helpers) == 2 and all(helper.poll() is not None for helper in helpers)
    assert len(ends[0][1]) > 13
    np.testing.assert_equal(*ends)


def test_a_helper_outlives_sigterm_and_a_broken_off_step_and_is_replaced_after_its_death():
    settings = {"num_envs_per_env_runner": 8, "bullet_processes": 2}
    with trained(1, "ppo", HOPPER, **settings) as algorithm, closing(make_bullet(HOPPER, 8)) as one:
        (helper,), split, seeds = helpers_of(algorithm), algorithm.env_runner.env, list(range(8))
        helper.terminate()
        algorithm.train()
        actions = np.zeros((8, 3), np.float32)
        actions[0] = np.nan  # refused here, once the helper has been asked
        with pytest.raises(ValueError, match="NaN"):
            split.step(actions)
        np.testing.assert_equal(split.reset(seed=seeds), one.reset(seed=seeds))
        helpers_of(algorithm)[0].kill()
        with pytest.raises(EnvError, match=f"a process that steps {HOPPER} has died"):
            algorithm.train()
        assert algorithm.train()["training_iteration"] == 3


def test_a_helper_ends_when_its_run_is_killed():
    code = (
        "import os; from rllib_ugtc.envs.bullet.split import SplitBatch;"
        f"batch = SplitBatch('{HOPPER}', 2, 2); batch.reset(seed=[0, 1]);"
        "print(batch.helpers[0].process.pid, flush=True); os._exit(0)"
    )
    with suppress(psutil.NoSuchProcess):  # its stderr is shared, so `python` has waited for it
        helper = psutil.Process(int(python(code).stdout))
        assert helper.status() == psutil.STATUS_ZOMBIE or not psutil.wait_procs([helper], 30)[1]
