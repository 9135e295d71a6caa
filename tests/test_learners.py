"""Remote runners and learners give what one process would."""

from contextlib import ExitStack

import gymnasium as gym
import numpy as np
import pytest
import ray
import torch
from ray import tune

from rllib_ugtc import UGTCConfig
from rllib_ugtc.core.data.rollout import Rollout
from rllib_ugtc.errors import InputError
from rllib_ugtc.rllib import instance

TINY = {
    "env": "Pendulum-v1",
    "num_envs_per_env_runner": 4,
    "rollout_fragment_length": 16,
    "minibatch_size": 21,  # shares of unequal size, and a last minibatch with nothing for rank 1
}
ON_POLICY = {"num_epochs": 2}
OFF_POLICY = {
    "num_steps_sampled_before_learning_starts": 0,
    "updates_per_step": 0.125,
    "fcnet_hiddens": [32, 32],
}


class Recording(gym.Env):
    """Plays a fixed stream for each of four envs, however they are spread over runners."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, config):
        self.number = max(config.worker_index - 1, 0) * 2 + config.vector_index
        self.stream = np.random.default_rng(self.number)

    def reset(self, *, seed=None, options=None):
        return self.stream.normal(self.number, 1 + self.number, 3).astype(np.float32), {}

    def step(self, action):
        terminated, truncated = self.stream.random(2) < 0.1
        return self.reset()[0], self.stream.normal(self.number), terminated, truncated, {}


@pytest.fixture(scope="module", autouse=True)
def private_instance():
    instance.start_private(num_cpus=8, num_gpus=1)
    yield
    ray.shutdown()


@pytest.fixture
def build():
    with ExitStack() as stack:

        def build(method="ugtc-ppo", **settings):
            family = ON_POLICY if method.endswith("ppo") else OFF_POLICY
            config = UGTCConfig(method, preset=False).update_from_dict(TINY | family | settings)
            algorithm = config.build_algo()
            stack.callback(algorithm.stop)
            return algorithm

        yield build


def on_each_learner(algorithm, function):
    return [result.get() for result in algorithm.learner_group.foreach_learner(function)]


def arrays(algorithm):
    saved = algorithm.snapshot().arrays
    return saved["model"] | saved["training"] | saved.get("replay", {})


def assert_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], 1e-3, 2e-5, err_msg=name)


@pytest.mark.parametrize("method", ["ugtc-ppo", "ugtc-lt-ppo", "td3", "ugtc-lt-sac"])
def test_two_learners_stay_identical_and_update_as_one(build, monkeypatch, method):
    one, two = build(method), build(method, num_learners=2)
    start, stored, put = arrays(one), [], ray.put
    monkeypatch.setattr(ray, "put", lambda value: stored.append(value) or put(value))
    one.train(), two.train()
    assert [type(value) for value in stored] == [Rollout]
    assert_close(arrays(two), arrays(one))
    with pytest.raises(AssertionError):
        assert_close(start, arrays(one))

    for _ in range(3):
        two.train()
    first, second = on_each_learner(two, lambda own: own.get_state(["rl_module", "optimizer"]))
    np.testing.assert_equal(first, second)
    np.testing.assert_equal(first["rl_module"]["default_policy"], two.get_module().get_state())
    assert on_each_learner(two, lambda own: own.trainer.parallel.rank) == [0, 1]


def test_one_remote_learner_has_no_process_group_and_matches_a_local_one(build):
    local, remote = build(), build(num_learners=1)
    assert on_each_learner(remote, lambda _: torch.distributed.is_initialized()) == [False]
    local.train()
    for algorithm in (remote, local):
        algorithm.set_state(local.get_state())
    local.train(), remote.train()
    np.testing.assert_equal(arrays(remote), arrays(local))


@pytest.mark.parametrize("method", ["td3", "ugtc-lt-sac"])
def test_a_remote_runner_fills_the_replay_as_a_local_one(build, method):
    local, remote = build(method), build(method, num_env_runners=1)
    for _ in range(3):
        local.train(), remote.train()
    np.testing.assert_equal(arrays(remote), arrays(local))


def test_statistics_do_not_depend_on_the_number_of_runners(build):
    states = []
    for runners, envs in [(0, 4), (1, 4), (2, 2)]:
        # Unclipped, so that the critics owe nothing to the actions, which differ with the layout.
        algorithm = build(
            env=Recording, num_env_runners=runners, num_envs_per_env_runner=envs, grad_clip=None
        )
        for _ in range(3):
            algorithm.train()
        states.append(algorithm.get_module().get_state())
    np.testing.assert_equal(states[1], states[0])
    names = [n for n in states[0] if n.startswith(("observations.", "returns.", "critics."))]
    assert any("typical" in name for name in names)
    assert_close(*({name: state[name] for name in names} for state in (states[2], states[0])))


def test_advantages_are_computed_in_the_runners_process(build, monkeypatch):
    algorithm = build(num_env_runners=1)
    algorithm.train()  # the first rollout's are redone, once the normalisers have a scale
    monkeypatch.setattr(type(algorithm.get_module().model), "estimate", None)
    before = arrays(algorithm)
    algorithm.train()
    with pytest.raises(AssertionError):
        assert_close(arrays(algorithm), before)


def test_overlapped_sampling_learns_and_is_seeded(build):
    settings = {"env": "CartPole-v1", "num_envs_per_env_runner": 16, "minibatch_size": 256}
    settings |= {"rollout_fragment_length": 64, "num_epochs": 8, "lr": 1e-3}
    twins = [build(num_env_runners=1, overlap_sampling=True, **settings) for _ in range(2)]
    in_step = build(**settings)
    for iteration in range(25):
        result, _ = (twin.train() for twin in twins)
        if iteration < 2:  # only the first rollout has the weights that it would have had anyway
            in_step.train()
            ours, theirs = arrays(twins[0]), arrays(in_step)
            assert all(np.array_equal(ours[n], theirs[n]) for n in ours) == (iteration == 0)
    np.testing.assert_equal(*map(arrays, twins))
    assert result["env_runners"]["episode_return_mean"] > 100


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_gpu_that_ray_declares_and_torch_cannot_find_is_named(build):
    with pytest.raises(InputError, match="num_gpus_per_learner=1, but torch finds no GPU"):
        build(num_learners=1, num_gpus_per_learner=1)


def report_placement(*, algorithm, result, **_):
    def group(_):
        return ray.get_runtime_context().get_placement_group_id()

    groups = on_each_learner(algorithm, group) + algorithm.env_runner_group.foreach_env_runner(
        group
    )
    result["placed"] = groups.count(group(None)) if group(None) else 0


def test_a_tune_trial_places_its_actors_in_its_bundles(tmp_path):
    config = UGTCConfig("ugtc-ppo").update_from_dict(TINY).env_runners(num_env_runners=1)
    config.learners(num_learners=2, num_cpus_per_learner=0.5)
    config.callbacks(on_train_result=report_placement)
    run = tune.RunConfig(storage_path=str(tmp_path), stop={"training_iteration": 2}, verbose=0)
    (result,) = tune.Tuner(config.algo_class, param_space=config, run_config=run).fit()
    assert result.error is None
    assert (result.metrics["training_iteration"], result.metrics["placed"]) == (2, 3)
