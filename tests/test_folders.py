"""A run's folder under renames, deletions, signals and other processes."""

import os
import shutil
import signal

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from helpers import python, sets, trained, ugtc
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

from rllib_ugtc.core.algorithms.optimizers import Optimizer
from rllib_ugtc.runs import checkpoint, folder, logs
from rllib_ugtc.runs.files import WriteError
from rllib_ugtc.runs.formatting import format_score
from rllib_ugtc.sampling.evaluation import Evaluator

STEPS = [32, 64, 96, 128]


@pytest.fixture(autouse=True)
def without_pictures(monkeypatch):
    monkeypatch.setattr(folder, "draw_curve", lambda *_: None)


def train(run, env="CartPole-v1", **settings):
    small = {"num_epochs": 1, "evaluation_interval": 2, "evaluation_duration": 1} | settings
    return ugtc("train", "ppo", env, "--no-preset", "--steps", 128, "--out", run, *sets(**small))


def contents(run):
    return {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}


def before_call(monkeypatch, owner, name, action, number=1):
    """Do `action` within that call of a method."""
    method, calls = getattr(owner, name), []

    def wrapped(*arguments, **keywords):
        calls.append(None)
        if len(calls) == number:
            action()
        return method(*arguments, **keywords)

    monkeypatch.setattr(owner, name, wrapped)


def raising(*numbers):
    return lambda: [signal.raise_signal(number) for number in numbers]


@pytest.mark.parametrize("emptied", [False, True])
def test_a_run_whose_folder_was_deleted_leaves_its_successor_alone(tmp_path, emptied):
    run = tmp_path / "run"
    with pytest.raises(WriteError, match="deleted"), trained(1, run_dir=run, steps=64) as first:
        for path in list(run.iterdir()) if emptied else [run]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        assert train(run).status == 0
        second = contents(run)
        first.train()
    assert contents(run) == second


def test_a_run_follows_its_folder_to_a_new_name(tmp_path, monkeypatch):
    def move():
        (tmp_path / "old").rename(tmp_path / "new")
        (tmp_path / "old").mkdir()

    before_call(monkeypatch, Evaluator, "score", move)
    status, out, _ = train(tmp_path / "old")
    assert (status, f"Run folder  {tmp_path / 'new'}" in out) == (0, True)
    assert not list((tmp_path / "old").iterdir())
    assert logs.read_table(tmp_path / "new")["env_steps"].tolist() == STEPS
    assert checkpoint.load(tmp_path / "new").progress["env_steps"] == 128


def test_the_best_policy_of_a_discarded_attempt_goes_with_it(tmp_path):
    with trained(1, "ppo", run_dir=tmp_path, evaluation_interval=1) as algorithm:
        algorithm.progress.best_return = 1e6
        algorithm.recorder.folder.save_best(algorithm.snapshot(brief=True))
    checkpoint.series(tmp_path)[0].unlink()  # as if killed before it was written
    with trained(1, "a2c", run_dir=tmp_path, resume=True, evaluation_interval=1):
        assert checkpoint.load(tmp_path, best=True).settings.method == "a2c"


@pytest.mark.parametrize("torn", [b"", b"\x40\0\0\0\0\0\0\0half a record"])
def test_a_running_tensorboard_follows_a_resume(tmp_path, torn):
    def write(after, values):
        log = logs.Logs(tmp_path, after)
        for steps, value in values.items():
            log.write({"env_steps": steps, "lr": value}, None)
        log.close()

    write(0, {1: 1, 2: 1, 3: 1})
    with (tmp_path / logs.EVENTS).open("ab") as file:
        file.write(torn)
    scalars = event_accumulator.EventAccumulator(str(tmp_path)).Reload()
    tensors = plugin_event_accumulator.EventAccumulator(str(tmp_path)).Reload()
    write(1, {2: 5, 4: 5})
    assert [(e.step, e.value) for e in scalars.Reload().Scalars("policy/lr")] == [
        *((1, 1), (2, 5), (4, 5))
    ]
    assert [event.step for event in tensors.Reload().Tensors("policy/lr")] == [1, 2, 4]


def test_a_forked_child_does_not_keep_the_lock_of_a_dead_run(tmp_path):
    code = """
import multiprocessing, os, pathlib, sys, time
from rllib_ugtc.runs.lock import FolderLock

def simulate(ready):
    os.close(1), os.close(2), ready.set(), time.sleep(100)

lock = FolderLock(pathlib.Path(sys.argv[1], ".lock"), None)
fork = multiprocessing.get_context("fork")
(child := fork.Process(target=simulate, args=[ready := fork.Event()])).start()
ready.wait()
print(child.pid, flush=True)
os._exit(0)
"""
    child = int(python(code, tmp_path).stdout)
    try:
        assert train(tmp_path).status == 0
    finally:
        os.kill(child, signal.SIGKILL)


@pytest.mark.parametrize(
    "numbers",
    [[signal.SIGHUP], [signal.SIGHUP] * 3, [signal.SIGTERM] * 2, [signal.SIGINT] * 2],
    ids=str,
)
def test_signals_in_an_update_let_it_finish_and_save(tmp_path, monkeypatch, numbers):
    before_call(monkeypatch, Optimizer, "step", raising(*numbers))
    status, _, err = train(tmp_path)
    assert (status, "Stopped and saved at 32 steps. To continue" in err) == (1, True), err


def test_a_run_under_nohup_stays_deaf_to_sighup(tmp_path, monkeypatch):
    before_call(monkeypatch, Optimizer, "step", raising(signal.SIGHUP))
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert train(tmp_path).status == 0
    finally:
        signal.signal(signal.SIGHUP, before)


def test_an_env_can_still_terminate_its_own_forked_process():
    code = """
import multiprocessing, time
from rllib_ugtc.runs.signals import interruption
fork = multiprocessing.get_context("fork")
ready = fork.Event()
with interruption(has_begun=lambda: True):
    child = fork.Process(target=lambda: (ready.set(), time.sleep(30)))
    child.start()
    assert ready.wait(30)
    child.terminate()
    child.join()
print(child.exitcode)
"""  # in a process of its own: one that has run Ray cannot fork
    assert int(python(code).stdout) == -signal.SIGTERM


@pytest.mark.parametrize("evaluation", [1, 2, 3])  # midway, at the budget, and the final one
def test_an_evaluation_that_was_broken_off_is_made_up_for(tmp_path, monkeypatch, evaluation):
    whole, run = tmp_path / "whole", tmp_path / "run"
    train(whole)
    before_call(monkeypatch, Evaluator, "score", raising(*[signal.SIGINT] * 2), evaluation)
    assert train(run).status == 1
    assert ugtc("resume", run).status == 0
    tables = [logs.read_table(path) for path in (run, whole)]
    np.testing.assert_equal(*({k: v for k, v in t.items() if "second" not in k} for t in tables))
    for best in (False, True):
        np.testing.assert_equal(*(checkpoint.load(r, best=best).arrays for r in (run, whole)))


def test_a_longer_budget_says_when_it_raises_the_learning_rate(tmp_path):
    train(tmp_path / "falling", lr="[[0, 1e-3], [100%, 1e-4]]")
    err = ugtc("resume", tmp_path / "falling", "--steps", 256).err
    assert "lr goes from 0.0001 up to 0.00055" in err
    train(tmp_path / "flat", lr=1e-3)
    assert "raises" not in ugtc("resume", tmp_path / "flat", "--steps", 160).err


def test_a_tiny_score_is_printed_with_its_digits(tmp_path):
    def tiny():
        return gym.wrappers.TransformReward(CartPoleEnv(), lambda _: 2.5e-6)

    gym.register("TinyRewards-v0", tiny, max_episode_steps=4)
    _, out, err = train(tmp_path, "TinyRewards-v0")
    assert "1e-05 ± 0 over" in out and "return    1e-05" in err
    assert [format_score(x, x / 10) for x in (500, 0.0123, 0)] == [
        *("500.0 ± 50.0", "0.0123 ± 0.0012", "0.0 ± 0.0")
    ]
