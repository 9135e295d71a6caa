"""Runners and learners that die, hang or fail."""

import os
import signal
import threading
import traceback
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
from gymnasium.envs.classic_control import CartPoleEnv

from rllib_ugtc import UGTCConfig
from rllib_ugtc.errors import EnvError
from rllib_ugtc.rllib import instance, sampling
from rllib_ugtc.rllib import learner_group as learners


class Faulty(CartPoleEnv):
    """In a remote runner, does what a file named `WORKER-FAULT` in its folder asks."""

    def __init__(self, config):
        super().__init__()
        self.folder, self.worker = Path(config["folder"]), config.worker_index
        if self.asked("construct"):
            raise KeyError("no licence")

    def asked(self, fault):
        return (self.folder / f"{self.worker}-{fault}").exists()

    def step(self, action):
        if self.asked("hang"):
            (self.folder / f"{self.worker}-hang").unlink()
            threading.Event().wait()
        if self.asked("crash"):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.asked("raise"):
            raise ZeroDivisionError("the cart fell off")
        observation, reward, *rest = super().step(action)
        return observation, np.nan if self.asked("nan") else reward, *rest


@pytest.fixture(scope="module", autouse=True)
def private_instance():
    instance.start_private(num_cpus=8)
    yield
    ray.shutdown()


@pytest.fixture(scope="module")
def build(private_instance, tmp_path_factory):
    with ExitStack() as stack:

        def build(*faults, **settings):
            folder = tmp_path_factory.mktemp("faults")
            for fault in faults:
                (folder / fault).touch()
            given = {"num_envs_per_env_runner": 2, "rollout_fragment_length": 16, "num_epochs": 2}
            config = UGTCConfig("ugtc-ppo").environment(Faulty, env_config={"folder": str(folder)})
            algorithm = config.update_from_dict(given | settings).build_algo()
            stack.callback(algorithm.stop)
            return algorithm

        yield build


@pytest.fixture(scope="module")
def runners(build):
    return build(num_env_runners=2, overlap_sampling=True, sample_timeout_s=5)


@pytest.fixture(scope="module")
def parallel(build):
    return build(num_learners=2)


@pytest.fixture
def inject(runners):
    folder = Path(runners.settings.env_config["folder"])
    runner_pids(runners)  # waits for the rollouts under way
    yield lambda fault: (folder / fault).touch()
    for path in folder.iterdir():
        path.unlink()


def runner_pids(algorithm):
    return algorithm.env_runner_group.foreach_env_runner(lambda _: os.getpid())


def learner_pids(algorithm):
    return [r.get() for r in algorithm.learner_group.foreach_learner(lambda _: os.getpid())]


def train_twice(algorithm):
    """Twice, because the first rollout may have been sampled ahead. Returns the new restarts."""
    before = algorithm.progress.env_steps
    restarts = algorithm._remote.restarts
    result = [algorithm.train() for _ in range(2)][-1]
    assert result["timesteps_total"] == before + 2 * algorithm.settings.rollout_steps
    return result["fault_tolerance"]["num_remote_worker_restarts"] - restarts


def test_a_killed_runner_is_replaced(runners, caplog, capfd):
    runners.train()
    first, second = runner_pids(runners)
    os.kill(second, signal.SIGKILL)
    assert train_twice(runners) == 1
    assert [pid in (first, second) for pid in runner_pids(runners)] == [True, False]
    assert caplog.messages == [f"runner 2 of {runners.settings.env} died; replacing it"]
    assert capfd.readouterr().out == ""


def test_a_hung_env_is_named_and_its_runner_replaced(runners, inject, caplog):
    hung = psutil.Process(runner_pids(runners)[0])
    inject("1-hang")
    assert train_twice(runners) == 1
    name = f"runner 1 of {runners.settings.env}"
    assert caplog.messages == [f"{name} gave no rollout within sample_timeout_s=5; replacing it"]
    hung.wait(30)


def test_an_envs_exception_arrives_as_itself_with_its_traceback(runners, inject):
    inject("2-raise")
    restarts = runners._remote.restarts
    with pytest.raises(ZeroDivisionError, match=r"^the cart fell off$") as caught:
        train_twice(runners)
    text = "".join(traceback.format_exception(caught.value))
    assert 'in step\n    raise ZeroDivisionError("the cart fell off")' in text
    assert runners._remote.restarts == restarts


def test_a_nan_in_a_remote_env_is_named(runners, inject):
    inject("1-nan")
    with pytest.raises(EnvError, match="reward of env 0 is nan"):
        train_twice(runners)


def test_an_env_that_cannot_be_built_in_a_runner_fails_the_build(build):
    with pytest.raises(KeyError, match="no licence"):
        build("1-construct", num_env_runners=1)


def test_an_env_that_always_crashes_ends_the_run(build, monkeypatch):
    monkeypatch.setattr(sampling, "ATTEMPTS", 2)
    with pytest.raises(RuntimeError, match=r"runner 1 of .*Faulty died, 2 times in a row"):
        build("1-crash", num_env_runners=1).train()


def die_in_the_third_step(learner):
    optimizer, steps = learner.trainer.optimizer, iter(range(2))
    step = optimizer.step

    def step_or_die(*arguments):
        if next(steps, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return step(*arguments)

    optimizer.step = step_or_die


def test_a_learner_killed_in_an_update_costs_no_work(parallel, caplog):
    parallel.train()
    start, ends = parallel.get_state(), []
    for killed in (False, True):
        parallel.set_state(start)
        pids = learner_pids(parallel)
        parallel.train()
        if killed:
            parallel.learner_group.foreach_learner(die_in_the_third_step, remote_actor_ids=[1])
        parallel.train(), parallel.train()
        assert set(learner_pids(parallel)).isdisjoint(pids) == killed
        ends.append(parallel.snapshot().arrays)
    np.testing.assert_equal(*ends)
    assert caplog.messages == ["a learner died; restarting the learners"]


def test_a_learner_that_keeps_dying_is_an_error_and_leaves_the_state_whole(parallel, monkeypatch):
    monkeypatch.setattr(learners, "ATTEMPTS", 1)
    before = parallel.snapshot().arrays
    os.kill(learner_pids(parallel)[0], signal.SIGKILL)
    with pytest.raises(RuntimeError, match="a learner died"):
        parallel.train()
    np.testing.assert_equal(parallel.snapshot().arrays, before)


def test_a_rebuilt_learner_has_the_replay_of_the_last_checkpoint():
    config = UGTCConfig("td3", preset=False).environment("Pendulum-v1").learners(num_learners=1)
    algorithm = config.training(num_envs_per_env_runner=2, rollout_fragment_length=8).build_algo()
    try:
        algorithm.train()
        saved = algorithm.snapshot().arrays["replay"]["rows"]
        algorithm.train()
        os.kill(learner_pids(algorithm)[0], signal.SIGKILL)
        np.testing.assert_equal(algorithm.snapshot().arrays["replay"]["rows"], saved)
        algorithm.train()
        rows = algorithm.snapshot().arrays["replay"]["rows"]
    finally:
        algorithm.stop()
    assert (len(saved), len(rows)) == (8, 16)
    np.testing.assert_equal(rows[:7], saved[:7])  # the eighth is now marked as cut short


def test_a_learners_own_error_is_not_taken_for_its_death(build, caplog):
    algorithm = build(num_learners=1, optimizer="sgd", lr=1e30, grad_clip=None)
    with pytest.raises(FloatingPointError, match="the loss became NaN or infinite"):
        algorithm.train()
    assert caplog.messages == []
