"""A run that is stopped and resumed ends as the uninterrupted one does, bit for bit."""

import csv
import json
import logging
import random
import shutil
import sys

import gymnasium as gym
import numpy as np
import pytest
import ray
from helpers import SMALL, running, same, sets, trained, ugtc, weights
from ray.rllib.connectors.env_to_module import FlattenObservations, PrevActionsPrevRewards
from toy_envs import Constant, Follow, GlobalDice

from rllib_ugtc import UGTC, InputError, UGTCConfig, load_agent
from rllib_ugtc.envs.source import EnvSource
from rllib_ugtc.envs.state import NoStateError, put_state, state_of
from rllib_ugtc.rllib import instance
from rllib_ugtc.runs import checkpoint, folder
from rllib_ugtc.runs.logs import read_table
from rllib_ugtc.runs.packing import pack, unpack
from rllib_ugtc.settings.method import Method

TIMES = ("train_seconds", "wall_seconds", "steps_per_second")
SHORT = {"max_episode_steps": 13}  # so that a stop falls in mid-episode, and limits follow it


@pytest.fixture(autouse=True)
def without_pictures(monkeypatch):
    monkeypatch.setattr(folder, "draw_curve", lambda *_: None)


def build(method, env, **settings):
    parts = Method.parse(method)
    small = SMALL | {"steps": 192, "evaluation_interval": 2, "evaluation_duration": 2}
    if "off_policy" in parts.traits:
        small |= {"num_steps_sampled_before_learning_starts": 40, "minibatch_size": 16}
        small |= {"updates_per_step": 0.25, "replay_capacity": 80}
    if parts.ugtc:
        small |= {"ugtc_hiddens": [8]}
    if parts.lt:
        small |= {"pool_size": 8}
    config = UGTCConfig(method, preset=False).environment(env)
    return config.update_from_dict(small | settings).build_algo()


def outcome(run, stops, method, env, **settings):
    """All that a run leaves but its times, when it is stopped after each of those iterations."""
    for stop in [*stops, 6]:
        random.seed(stop), np.random.seed(stop)  # a new process would have others
        with running(build(method, env, run_dir=run, resume=True, **settings)) as algorithm:
            while algorithm.progress.iteration < stop:
                algorithm.train()
    with (run / "metrics.csv").open() as file:
        rows = [{k: v for k, v in row.items() if k not in TIMES} for row in csv.DictReader(file)]
    summary = json.loads((run / "summary.json").read_text())
    assert len(rows) == 6
    return {
        "rows": rows,
        "summary": {k: v for k, v in summary.items() if k not in TIMES},
        "last": checkpoint.load(run, groups=["model", "training", "evidence", "replay"]).arrays,
        "best": checkpoint.load(run, best=True).arrays,
    }


def assert_exact(tmp_path, *arguments, **settings):
    whole = outcome(tmp_path / "whole", [], *arguments, **settings)
    np.testing.assert_equal(outcome(tmp_path / "pieces", [1, 3], *arguments, **settings), whole)


@pytest.mark.parametrize(
    ("method", "env"),
    [
        ("ppo", "CartPole-v1"),
        ("a2c", "MountainCar-v0"),
        ("ugtc-ppo", "Acrobot-v1"),
        ("ugtc-a2c", "FrozenLake-v1"),
        ("ppo", "IndoorEscape-v0"),
        ("lt-a2c", "IndoorEscape-v0"),
        ("lt-ppo", "Pendulum-v1"),
        ("ugtc-lt-ppo", "CartPole-v1"),
        ("ugtc-lt-a2c", "RandomMDP-v0"),
        ("sac", "Pendulum-v1"),
        ("ddpg", "MountainCarContinuous-v0"),
        ("ugtc-td3", "Pendulum-v1"),
        ("lt-td3", "MountainCarContinuous-v0"),
        ("ugtc-lt-sac", "Pendulum-v1"),
    ],
)
def test_a_resumed_run_is_the_uninterrupted_one(method, env, tmp_path):
    assert_exact(tmp_path, method, env, env_config=SHORT)


class Dice(GlobalDice):
    """Offers its state, and draws from its own generator and from the global ones."""

    def __init__(self):
        super().__init__(length=5)

    def observe(self):
        return super().observe() + np.float32(self.np_random.random())

    def get_env_state(self):
        return {"time": self.time}

    def set_env_state(self, state):
        self.time = state["time"]


def test_so_it_is_on_a_users_env_that_offers_its_state(tmp_path):
    assert_exact(tmp_path, "ppo", Dice)


def test_so_it_is_with_callbacks_whose_episodes_keep_their_data(tmp_path):
    def count(*, episode, **_):
        steps = episode.custom_data["steps"] = episode.custom_data.get("steps", 0) + 1
        assert steps == episode.t

    settings = {"env_config": SHORT, "callbacks_on_episode_step": count}
    assert_exact(tmp_path, "ppo", "IndoorEscape-v0", **settings)


def test_so_it_is_with_remote_runners_whose_hooks_and_connectors_work(tmp_path):
    def count(*, metrics_logger, env_runner, **_):
        metrics_logger.log_value(("ends", str(env_runner.worker_index)), 1, reduce="sum")
        metrics_logger.log_value("all_ends", 1, reduce="sum")

    settings = {
        "num_env_runners": 2,
        "env_config": SHORT,
        "callbacks_on_episode_end": count,
        "env_to_module_connector": lambda *_: [PrevActionsPrevRewards(), FlattenObservations()],
    }
    instance.start_private(num_cpus=2)
    try:
        with running(build("ppo", "MountainCar-v0", **settings)) as algorithm:
            algorithm.train()
            algorithm.save_to_path(tmp_path)
            figures, expected = algorithm.train()["env_runners"], weights(algorithm)
            algorithm.restore_from_path(tmp_path)
            algorithm.train()
            assert same(weights(algorithm), expected)
    finally:
        ray.shutdown()
    assert (figures["ends"], figures["all_ends"]) == ({"1": 4, "2": 4}, 8)
    assert len(expected["observations.mean"]) > 2


def test_an_env_that_offers_no_state_starts_new_episodes(tmp_path, caplog):
    whole = outcome(tmp_path / "whole", [], "ppo", Follow)
    pieces = outcome(tmp_path / "pieces", [3], "ppo", Follow)
    assert pieces["rows"][:3] == whole["rows"][:3]
    assert not same(pieces["last"]["model"], whole["last"]["model"])
    assert not caplog.records


class Unsavable(Dice):
    def get_env_state(self):
        return {"handle": object()}


class Changed(Dice):
    def set_env_state(self, state):
        self.time = state["clock"]


@pytest.mark.parametrize(("env", "verb"), [(Unsavable, "save"), (Changed, "restore")])
def test_a_faulty_offer_costs_only_the_episodes(env, verb, tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        assert outcome(tmp_path, [3], "ppo", env)["summary"]["env_steps"] == 192
    assert f"cannot {verb} the state" in caplog.text


@pytest.mark.parametrize("name", ["CartPole-v1", "Taxi-v3", "CliffWalking-v1", "SlipperyGrid-v0"])
def test_a_single_env_goes_on_from_its_state(name):
    def play(env):
        steps = []
        for time in range(40):
            steps.append(env.step(time % 2)[:4])
            if any(steps[-1][2:]):
                env.reset()
        return steps

    first, second = (EnvSource.find(name, SHORT).one() for _ in range(2))
    first.reset(seed=1), second.reset(seed=2), play(first)
    put_state(second, unpack(pack(state_of(first))))
    np.testing.assert_equal(play(second), play(first))


def test_a_wrapper_that_may_hold_more_is_not_taken_for_stateless():
    env = gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 2)
    with pytest.raises(NoStateError, match="FrameStackObservation"):
        state_of(env)


def test_packing_keeps_every_type_and_bit():
    numbers = [0.1, -0.0, np.inf, np.nan, 2**100, np.float32(0.1), np.bool_(True), np.int8(-3)]
    arrays = [np.zeros((0, 2), np.float16), np.array(1.5), np.arange(6).reshape(2, 3).T]
    value = {"numbers": numbers, (1, None): arrays, 2: ({"array"}, ["list"], "é")}
    assert repr(unpack(pack(value))) == repr(value)
    with pytest.raises(TypeError, match="ndarray is not plain data"):
        pack([np.array([print])])


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    run = tmp_path_factory.mktemp("resume") / "run"
    with running(build("ugtc-lt-ppo", "CartPole-v1", run_dir=run, lr=0.01)) as algorithm:
        for _ in range(3):
            algorithm.train()
    return run


@pytest.fixture
def run(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "run")


def contents(run):
    return {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}


def logged_steps(run):
    return [int(line.split(",")[0]) for line in (run / "metrics.csv").read_text().split()[1:]]


def edit(run, old, new):
    text = (run / "config.yaml").read_text()
    assert old in text
    (run / "config.yaml").write_text(text.replace(old, new))


def test_a_smaller_and_then_a_larger_budget_lose_nothing(run, tmp_path):
    direct = shutil.copytree(run, tmp_path / "direct")
    assert "Resuming at 96 steps, in mid-episode" in ugtc("resume", direct, "--steps", 256).err
    before = load_agent(run).model.state_dict()
    assert ugtc("resume", run, "--steps", 32).status == 0
    assert json.loads((run / "summary.json").read_text())["env_steps"] == 96
    assert same(load_agent(run).model.state_dict(), before)
    for steps in (160, 64, 256):
        assert ugtc("resume", run, "--steps", steps).status == 0
    assert logged_steps(run) == list(range(32, 257, 32))
    assert same(load_agent(run).model.state_dict(), load_agent(direct).model.state_dict())


@pytest.mark.parametrize(
    ("old", "new", "told", "last"),
    [
        ("lr: 0.01", "lr: 3e-4", "in mid-episode\nlr was 0.01 and is now 0.0003", 192),
        ("sampler: sghmc", "sampler: sgld", "sampler was sghmc and is now sgld", 192),
        ("rollout_fragment_length: 8", "rollout_fragment_length: 20", "was 8 and is now 20", 256),
        ("num_envs_per_env_runner: 4", "num_envs_per_env_runner: 5", "with new episodes", 216),
        ("seed: 0", "seed: 1", "with new episodes", 192),
    ],
)
def test_an_edited_setting_takes_effect_and_is_told(run, old, new, told, last):
    edit(run, old, new)
    status, _, err = ugtc("resume", run)
    assert (status, told in err) == (0, True), err
    assert checkpoint.load(run).progress["env_steps"] == logged_steps(run)[-1] == last


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ("ugtc_hiddens: [8]", "ugtc_hiddens: [9]", "ugtc_hiddens is (8,) there and (9,) here"),
        ("CartPole-v1", "Acrobot-v1", "does not fit"),
        ("gamma: 0.99", "gamma: 9.9", "config.yaml: gamma=9.9"),
        ("gamma:", "gama:", "config.yaml: unknown setting 'gama'"),
    ],
)
def test_an_edit_that_cannot_work_exits_2_and_changes_nothing(run, old, new, told):
    edit(run, old, new)
    before = contents(run)
    status, _, err = ugtc("resume", run)
    assert (status, told in err) == (2, True), err
    assert contents(run) == before


def test_a_better_policy_from_after_the_last_checkpoint_stays_the_best(tmp_path):
    class Fading(Constant):
        def step(self, action):
            self.reward = rewards[0]
            return super().step(action)

    rewards, settings = [1, 3, 2], {"run_dir": tmp_path, "evaluation_interval": 1, "resume": True}
    while rewards:
        with running(build("ppo", Fading, **settings)) as algorithm:
            algorithm.train()
        if rewards.pop(0) == 3:
            checkpoint.series(tmp_path)[0].unlink()
    assert checkpoint.load(tmp_path, best=True).progress["best_return"] == 12


@pytest.mark.parametrize(("reward", "best"), [(3, 12), (1, 4)])
def test_scores_on_another_env_do_not_count_as_the_best(tmp_path, reward, best):
    settings = {"run_dir": tmp_path, "evaluation_interval": 1, "resume": True}
    for each in (3, reward):
        with running(build("ppo", Constant, env_config={"reward": each}, **settings)) as algorithm:
            algorithm.train()
    assert checkpoint.load(tmp_path, best=True).progress["best_return"] == best


def test_without_evaluations_the_best_is_the_final_policy_less_its_replay(tmp_path):
    settings = {"run_dir": tmp_path, "evaluation_interval": 0}
    with running(build("sac", "Pendulum-v1", **settings)) as algorithm:
        algorithm.train()
        algorithm.finish()
    best, last = (checkpoint.load(tmp_path, best=flag).arrays for flag in (True, False))
    assert same(best["model"], last["model"])
    assert "replay" in last and "replay" not in best


def rename_env(run, env, **more):
    file = checkpoint.series(run)[0]
    saved = checkpoint.load(file)
    saved.settings = saved.settings.model_copy(update={"env": env, **more})
    checkpoint.save(saved, file)
    edit(run, "env: CartPole-v1", f"env: {env}")


@pytest.mark.parametrize(
    ("env", "told"),
    [
        ("run.smuggled:Env-v0", "brings its code"),
        ("run.package.inner:Env-v0", "brings its code"),
        ("program.__main__:Env-v0", "is a program"),
        ("logging:FileHandler", "no subclass of gymnasium.Env"),
    ],
)
def test_a_strangers_run_gets_no_code_run(run, env, told, tmp_path, monkeypatch):
    trace = tmp_path / "trace"
    for file in ("run/smuggled.py", "run/package/__init__.py", "program/__main__.py"):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text(f"open({str(trace)!r}, 'w').close()")
    rename_env(run, env, env_config={"filename": str(trace)})
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for command in ("resume", "evaluate", "calibrate"):
        status, _, err = ugtc(command, run)
        assert (status, told in err, trace.exists()) == (2, True, False), command
    for path in (run, checkpoint.series(run)[0]):
        with pytest.raises(InputError, match=told):
            UGTC.from_checkpoint(path)
    assert not trace.exists()


def test_loading_an_agent_imports_nothing_that_the_checkpoint_names(run, tmp_path, monkeypatch):
    (tmp_path / "importable.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    rename_env(run, "importable:Env-v0")
    assert load_agent(run).act(np.zeros(4)) in (0, 1)
    assert "importable" not in sys.modules


def test_a_users_own_module_is_found_again(tmp_path):
    flags = "--steps", 32, "--out", tmp_path / "run"
    assert ugtc("train", "a2c", "toy_envs:ToyFollow-v0", *flags, *sets()).status == 0
    status, _, err = ugtc("resume", tmp_path / "run", "--steps", 64)
    assert (status, "Resuming at 32 steps, with new episodes" in err) == (0, True)


def test_restoring_an_earlier_state_changes_the_folder_only_once_training_goes_on(tmp_path):
    run, early = tmp_path / "run", tmp_path / "early"
    with trained(2, run_dir=run, steps=128) as algorithm:
        algorithm.save_to_path(early)
        for _ in range(2):
            algorithm.train()
        finished = contents(run)
        algorithm.restore_from_path(early)
        algorithm.evaluate()
    assert contents(run) == finished

    with trained(0, run_dir=run, resume=True, steps=256) as algorithm:
        algorithm.restore_from_path(early)
        algorithm.train()
    assert [file.name for file in checkpoint.series(run)] == [
        checkpoint.name_at(n) for n in (96, 64)
    ]
    assert read_table(run)["env_steps"].tolist() == [32, 64, 96]


def test_opening_a_finished_run_changes_nothing_until_it_trains(run):
    assert ugtc("resume", run, "--steps", 256).status == 0
    (run / "calibration.json").write_text("{}")
    before, again = contents(run), {"run_dir": run, "resume": True}
    build("ugtc-lt-ppo", "CartPole-v1", **again).stop()
    assert contents(run) == before
    final = checkpoint.series(run)[0]
    with running(build("ugtc-lt-ppo", "CartPole-v1", **again)) as algorithm:
        algorithm.train()
    assert final.read_bytes() == before[final]
    assert json.loads((run / "summary.json").read_text())["env_steps"] == 288
    assert logged_steps(run) == list(range(32, 289, 32))
    assert not (run / "calibration.json").exists()


def test_a_finished_run_without_its_checkpoints_is_not_trained_over(tmp_path):
    with trained(2, run_dir=tmp_path, steps=64):
        pass
    for file in checkpoint.series(tmp_path):
        file.unlink()
    before = contents(tmp_path)
    outcome = ugtc("resume", tmp_path, "--steps", 128)
    assert outcome.status == 2 and "no checkpoint to go on from" in outcome.err
    assert contents(tmp_path) == before
