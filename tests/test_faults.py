"""Faults in a one-process run, each injected: kills, a full disk, signals, envs and losses."""

import json
import os
import random
import resource
import signal
import sys
import threading
from contextlib import suppress
from itertools import count
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import SMALL, python, running, same, sets, trained, ugtc, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_envs import Constant, Follow

import rllib_ugtc
from rllib_ugtc import UGTCConfig
from rllib_ugtc.core.algorithms.optimizers import Optimizer
from rllib_ugtc.errors import EnvError
from rllib_ugtc.runs import checkpoint, folder, logs

PACKAGE = str(Path(rllib_ugtc.__file__).parent)
STEPS = [32, 64, 96, 128]
KILLS = 10


def train(run, env="CartPole-v1", **settings):
    small = {"num_epochs": 1, "evaluation_interval": 2, "evaluation_duration": 1} | settings
    return "train", "ppo", env, "--no-preset", "--steps", 128, "--out", run, *sets(**small)


def trace_lines(prefix, on_line):
    def local(frame, event, _):
        if event == "line":
            on_line()
        return local

    sys.settrace(lambda frame, *_: local if frame.f_code.co_filename.startswith(prefix) else None)


def forked(prepare, *command):
    """Run the command in a child. Gives its exit code, its errors, and if it left a process."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        status = 99
        try:
            os.setsid()
            signal.alarm(120)
            prepare()
            status, _, err = ugtc(*command)
            os.write(writing, err.encode())
        finally:
            os._exit(status)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        err = pipe.read()
    status, left = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), False
    with suppress(ProcessLookupError):
        os.killpg(child, 0)
        left = True
    return {"status": status, "err": err, "left": left}


def inject_faults(root):
    """In a process of its own, which pays for the imports once. Each fault gets a run folder."""
    root, report, dice = Path(root), {}, random.Random(0)
    folder.draw_curve = lambda *_: None
    often = {"checkpoint_seconds": 1e-9}
    assert ugtc(*train(root / "whole", **often)).status == 0

    for kind, prefix in {"anywhere": PACKAGE, "writing": f"{PACKAGE}/runs/files.py"}.items():
        lines = count()
        trace_lines(prefix, lines.__next__)
        ugtc(*train(root / f"counted {kind}", **often))
        sys.settrace(None)
        span = next(lines) // KILLS
        for number in range(KILLS):
            left = count(number * span + dice.randrange(span), -1)

            def prepare(prefix=prefix, left=left):
                trace_lines(prefix, lambda: next(left) or os.kill(os.getpid(), signal.SIGKILL))

            name = f"{kind} {number}"
            report[name] = forked(prepare, *train(root / name, **often))

    def limit_files(deadly):
        def after_two_saves(*arguments, save=folder.RunFolder.save, saves=count(1)):  # noqa: B008
            save(*arguments)
            if next(saves) == 2:
                size = checkpoint.series(arguments[0].path)[0].stat().st_size
                resource.setrlimit(resource.RLIMIT_FSIZE, (size // 2, size // 2))

        folder.RunFolder.save = after_two_saves
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if deadly else signal.SIG_IGN)

    report["mid-file"] = forked(lambda: limit_files(True), *train(root / "mid-file", **often))
    report["full"] = forked(lambda: limit_files(False), *train(root / "full", **often))

    def limit_logs():
        size = (root / "whole" / logs.EVENTS).stat().st_size * 3 // 4
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    report["full logs"] = forked(limit_logs, *train(root / "full logs", evaluation_interval=0))

    def second_writer(*_, **__):
        report["second"] = forked(lambda: None, "resume", root / "busy")

    with trained(1, "ppo", run_dir=root / "busy", callbacks_on_train_result=second_writer):
        print(json.dumps(report))


@pytest.fixture(scope="module")
def injected(tmp_path_factory):
    root = tmp_path_factory.mktemp("faults")
    done = python("import sys, test_faults; test_faults.inject_faults(sys.argv[1])", root)
    return root, json.loads(done.stdout)


@pytest.fixture(autouse=True)
def without_pictures(monkeypatch):
    monkeypatch.setattr(folder, "draw_curve", lambda *_: None)


def assert_logs_have_each_step_once(run):
    assert logs.read_table(run)["env_steps"].tolist() == STEPS
    events = EventAccumulator(str(run)).Reload().Scalars("losses/vf_loss")
    assert [event.step for event in events] == STEPS


def assert_ends_as_the_whole_run(run):
    started = (run / "config.yaml").exists()
    outcome = ugtc(*(("resume", run) if started else train(run, checkpoint_seconds=1e-9)))
    assert (outcome.status, "damaged" in outcome.err) == (0, False), outcome.err
    whole = run.parent / "whole"
    for best in (False, True):
        np.testing.assert_equal(*(checkpoint.load(r, best=best).arrays for r in (run, whole)))
    assert_logs_have_each_step_once(run)
    assert [file.name for file in run.rglob(".*")] == [".lock"]


@pytest.mark.parametrize("kind", ["anywhere", "writing"])
@pytest.mark.parametrize("number", range(KILLS))
def test_after_kill_9_the_run_ends_as_if_nothing_had_happened(injected, kind, number):
    root, report = injected
    name = f"{kind} {number}"
    assert (report[name]["status"], report[name]["left"]) == (-signal.SIGKILL, False)
    assert_ends_as_the_whole_run(root / name)


def test_so_it_does_after_a_death_inside_the_writer_of_a_checkpoint(injected):
    root, report = injected
    assert report["mid-file"]["status"] == -signal.SIGXFSZ
    assert list(root.glob("mid-file/checkpoints/.*"))
    assert_ends_as_the_whole_run(root / "mid-file")


def test_a_full_disk_leaves_the_last_checkpoint_whole_and_says_so(injected):
    root, report = injected
    status, err = report["full"]["status"], report["full"]["err"]
    assert (status, "cannot write" in err, "Traceback" in err) == (1, True, False)
    assert "Stopped at 96 steps, of which 64 are saved. To continue: ugtc resume" in err
    assert_ends_as_the_whole_run(root / "full")


def test_so_does_a_disk_that_fills_in_the_middle_of_a_log(injected):
    root, report = injected
    run, err = root / "full logs", report["full logs"]["err"]
    assert (f"cannot write {run / logs.EVENTS}" in err, "Traceback" in err) == (True, False)
    assert "starting from the beginning" in ugtc("resume", run).err
    assert_logs_have_each_step_once(run)


def test_a_second_process_cannot_write_to_a_run(injected):
    second = injected[1]["second"]
    assert (second["status"], "another process is writing" in second["err"]) == (2, True)


def test_a_damaged_checkpoint_and_logs_of_rubbish_cost_only_their_steps(tmp_path):
    run = tmp_path / "run"
    for path in (run, tmp_path / "whole"):
        ugtc(*train(path, checkpoint_seconds=1e-9))
    (run / "summary.json").unlink()
    newest = checkpoint.series(run)[0]
    newest.write_bytes(newest.read_bytes()[:-1] + b"?")
    for name in (logs.TABLE, logs.EVENTS):
        (run / name).write_bytes((run / name).read_bytes()[:-20] + bytes(99) + b"\xff\n" * 99)
    err = ugtc("resume", run).err
    assert f"{newest} is damaged" in err
    assert "Resuming at 96 steps" in err
    assert_ends_as_the_whole_run(run)


class Scripted(Constant):
    """In its step `at` it calls `fault`, and pays what that returns."""

    fault, at = None, 20

    def __init__(self):
        super().__init__()
        self.steps = 0

    def step(self, action):
        self.steps += 1
        observation, reward, *rest = super().step(action)
        if Scripted.fault and self.steps == self.at:
            fault, Scripted.fault = Scripted.fault, None
            reward = fault() or reward
        return observation, reward, *rest


gym.register("Scripted-v0", Scripted)


def stopped_by(fault, run, saved, **settings):
    """Checks that so many steps are saved and that the run can be finished. Gives its errors."""
    Scripted.fault = fault
    status, out, err = ugtc(*train(run, "Scripted-v0", **settings))
    assert (status, out) == (1, "")
    assert err.endswith(f"saved at {saved} steps. To continue: ugtc resume '{run}'\n")
    assert checkpoint.load(run).progress["env_steps"] == saved
    assert not (run / "summary.json").exists()
    Scripted.fault = None
    assert ugtc("resume", run).status == 0
    assert_logs_have_each_step_once(run)
    return err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_the_iteration_finish(number, tmp_path):
    stopped_by(lambda: signal.raise_signal(number), tmp_path / "a run", saved=96)


def test_a_second_signal_stops_at_once_and_saves_what_is_whole(tmp_path):
    def twice():
        signal.raise_signal(signal.SIGINT), signal.raise_signal(signal.SIGINT)

    assert "Traceback" not in stopped_by(twice, tmp_path / "a run", saved=64)


def the_cart_falls_off():
    raise OSError("the cart fell off")


def test_an_envs_exception_keeps_its_traceback(tmp_path):
    err = stopped_by(the_cart_falls_off, tmp_path / "a run", saved=64)
    assert "in the_cart_falls_off\n" in err
    assert "OSError: the cart fell off" in err


def test_an_env_that_always_fails_is_not_tried_again():
    class Hopeless(Constant):
        def step(self, action):
            calls.append(action)
            the_cart_falls_off()

    calls = []
    with trained(0, env=Hopeless) as algorithm:
        calls.clear()
        with pytest.raises(OSError, match="fell off"):
            algorithm.train()
    assert len(calls) == 1


@pytest.mark.parametrize("reward", [np.nan, -np.inf, 1e100])
def test_a_reward_that_float32_cannot_hold_is_named(reward, tmp_path):
    err = stopped_by(lambda: reward, tmp_path / "a run", saved=64)
    assert f"Scripted-v0: reward of env 0 is {reward} at its step 20" in err
    assert all(
        np.isfinite(a).all() for a in checkpoint.load(tmp_path / "a run").arrays["model"].values()
    )


def wait_for_ever():
    threading.Event().wait()


def spin_for_ever():
    while True:
        pass


@pytest.mark.parametrize("hang", [wait_for_ever, spin_for_ever])
def test_a_hung_env_is_named_with_the_place_where_it_hangs(hang, tmp_path):
    err = stopped_by(hang, tmp_path / "a run", saved=64, sample_timeout_s=1)
    assert "Scripted-v0 hung after its step 19: it gave no other within sample_timeout_s=1" in err
    assert f"in {hang.__name__}\n" in err


def test_so_is_one_that_hangs_in_evaluation():
    Scripted.fault = wait_for_ever
    settings = {"sample_timeout_s": 0.5, "evaluation_duration": 60}
    with trained(0, env=Scripted, **settings) as algorithm, pytest.raises(EnvError, match="hung"):
        algorithm.evaluate()
    assert "ugtc-watchdog" not in [thread.name for thread in threading.enumerate()]


def test_a_long_rollout_of_steps_that_do_come_is_no_hang():
    class Slow(Constant):
        def step(self, action):
            threading.Event().wait(0.02)
            return super().step(action)

    settings = {"num_envs_per_env_runner": 1, "rollout_fragment_length": 60}
    with trained(1, env=Slow, sample_timeout_s=1, **settings) as algorithm:
        assert algorithm.progress.env_steps == 60


@pytest.mark.parametrize("method", ["ugtc-ppo", "ugtc-lt-a2c", "ugtc-sac", "lt-td3"])
def test_a_loss_that_is_not_finite_leaves_no_trace(method, tmp_path, monkeypatch):
    poison = torch.zeros(())  # a tensor, since recorded steps do not run Python again

    def poisoned(optimizer, lr, step=Optimizer.step):
        optimizer.flat.gradient.add_(poison)
        step(optimizer, lr)

    monkeypatch.setattr(Optimizer, "step", poisoned)
    settings = SMALL | {"run_dir": tmp_path, "minibatch_size": 16}
    if method[-3:] in ("sac", "td3"):
        settings |= {"num_steps_sampled_before_learning_starts": 0, "updates_per_step": 0.125}
    config = UGTCConfig(method).environment(Follow).update_from_dict(settings)
    with running(config.evaluation(evaluation_interval=0).build_algo()) as algorithm:
        algorithm.train()
        before = algorithm.snapshot(brief=True).arrays
        poison.fill_(np.nan)
        with pytest.raises(FloatingPointError, match="in iteration 2"):
            algorithm.train()
    np.testing.assert_equal(checkpoint.load(tmp_path, groups=list(before)).arrays, before)


def test_an_infinite_loss_whose_gradient_is_clipped_away_stops_the_run_too(tmp_path):
    settings = {"env_config": {"reward": 8e18}, "normalize_returns": False, "run_dir": tmp_path}
    with trained(0, env=Constant, **settings) as algorithm, pytest.raises(FloatingPointError):
        algorithm.train()
    assert checkpoint.series(tmp_path) == []


def test_an_update_that_was_broken_off_is_neither_saved_nor_built_on(tmp_path, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    run = tmp_path / "run"
    with trained(1, run_dir=run) as algorithm:
        good, expected = algorithm.save_to_path(tmp_path / "good"), weights(algorithm)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Optimizer, "step", interrupted)
            algorithm.train()
        for use in (algorithm.train, algorithm.agent, lambda: algorithm.save_to_path(good)):
            with pytest.raises(RuntimeError, match="restore a checkpoint"):
                use()
        algorithm.restore_from_path(good)
        assert same(weights(algorithm), expected)
        algorithm.train()
    assert checkpoint.load(run).progress["iteration"] == 2
