"""Envs whose copies cannot live side by side: one world, one port, or a few licences."""

import json
import socket
from collections import Counter
from contextlib import nullcontext
from itertools import count, cycle
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import ray
import torch
from helpers import same, sets, trained, ugtc, weights, weights_after
from toy_envs import Constant, unit_box

from rllib_ugtc import InputError
from rllib_ugtc.agent.calibration.truth import sampled_values
from rllib_ugtc.envs.copies import Room, Survey, open_copies
from rllib_ugtc.envs.source import EnvSource
from rllib_ugtc.envs.stepper import Stepper
from rllib_ugtc.rllib import instance
from rllib_ugtc.runs import checkpoint, folder, logs

ONE = {"num_envs_per_env_runner": 1}
LENGTH = 6
WORLD = SimpleNamespace()


@pytest.fixture(autouse=True)
def without_pictures(monkeypatch):
    monkeypatch.setattr(folder, "draw_curve", lambda *_: None)


class Walk(gym.Env):
    """Every episode takes LENGTH steps and pays 1 for each."""

    observation_space, action_space = unit_box(1), gym.spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.world = SimpleNamespace()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.world.time, self.world.place = 0, self.np_random.uniform(-0.4, 0.4)
        return np.float32([self.world.place]), {}

    def step(self, action):
        self.world.time += 1
        self.world.place += 0.1 * action
        return np.float32([self.world.place]), 1.0, self.world.time == LENGTH, False, {}

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


class SharedWalk(Walk):
    def __init__(self, render_mode=None):
        self.world = WORLD
        WORLD.running = True

    def step(self, action):
        assert WORLD.running
        return super().step(action)

    def close(self):
        WORLD.running = False


class SavedSharedWalk(SharedWalk):
    def get_env_state(self):
        return WORLD.time, WORLD.place

    def set_env_state(self, state):
        WORLD.time, WORLD.place = state


class NoisySharedWalk(SharedWalk):
    def step(self, action):
        observation, *rest = super().step(action)
        return observation + np.float32(np.random.default_rng().normal(0, 0.01)), *rest


class Server(Walk):
    def __init__(self, port, render_mode=None):
        super().__init__()
        self.socket = socket.create_server(("127.0.0.1", port))

    def close(self):
        self.socket.close()


class LateServer(Walk):
    """Takes its port in the first reset."""

    def __init__(self, port, render_mode=None):
        super().__init__()
        self.port, self.socket = port, None

    def reset(self, **options):
        self.socket = self.socket or socket.create_server(("127.0.0.1", self.port))
        return super().reset(**options)

    def close(self):
        if self.socket:
            self.socket.close()


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def mean_return(algorithm):
    return algorithm.evaluate()["env_runners"]["episode_return_mean"]


@pytest.mark.parametrize("env", ["SharedWalk", "NoisySharedWalk", "Server", "LateServer"])
def test_a_lone_simulator_trains_resumes_and_is_scored_truly(env, port, tmp_path):
    given = {"env_config.port": port} if "Server" in env else {}
    run, settings = tmp_path / "run", sets(steps=32, **ONE, **given)
    assert ugtc("train", "ppo", f"{__name__}:{env}", "--out", run, *settings).status == 0
    assert ugtc("resume", run, "--steps", 48).status == 0
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["eval_return_mean"], summary["eval_episodes"]) == (LENGTH, 10)
    outcome = ugtc("evaluate", run, "--json", "--video", tmp_path / "a.gif")
    assert json.loads(outcome.out)["return_mean"] == LENGTH


@pytest.mark.parametrize("env", [SharedWalk, NoisySharedWalk])
@pytest.mark.parametrize("hooks", [{}, {"callbacks_on_episode_end": lambda **_: None}])
def test_evaluation_leaves_no_false_episode_in_training(env, hooks):
    with trained(4, env=env, evaluation_interval=1, **ONE, **hooks) as algorithm:
        assert set(algorithm.progress.returns) == {LENGTH} == {mean_return(algorithm)}


def test_a_lone_simulator_that_offers_its_state_trains_as_if_unevaluated():
    evaluated = weights_after(3, env=SavedSharedWalk, evaluation_interval=1, **ONE)
    assert same(evaluated, weights_after(3, env=SavedSharedWalk, **ONE))


def test_so_does_one_copy_of_an_ordinary_env_that_does_not():
    evaluated = weights_after(3, env=Walk, evaluation_interval=1, **ONE)
    assert same(evaluated, weights_after(3, env=Walk, **ONE))


def test_a_lone_simulator_resumes_exactly(tmp_path):
    settings = {"env": SavedSharedWalk, "evaluation_interval": 1, **ONE}
    with trained(2, **settings) as algorithm:
        algorithm.save_to_path(tmp_path)
    with trained(0, **settings) as algorithm:
        algorithm.restore_from_path(tmp_path)
        algorithm.train(), algorithm.train()
        resumed = weights(algorithm)
    assert same(resumed, weights_after(4, **settings))


def test_a_simulator_that_starts_once_in_a_process_is_scored():
    starts = count()

    class Once(Walk):
        def __init__(self):
            super().__init__()
            assert next(starts) == 0

    with trained(2, env=Once, evaluation_interval=1, **ONE) as algorithm:
        assert mean_return(algorithm) == LENGTH


@pytest.mark.parametrize("env", [SharedWalk, Server])
def test_calibration_plays_its_branches_on_the_one_copy(env, port):
    given = {"env_config": {"port": port}} if env is Server else {}
    with trained(0, "lt-a2c", env, gamma=1.0, **ONE, **given) as algorithm:
        agent, source = algorithm.agent(), algorithm.config.env_source()
    truth = sampled_values(agent, source, 4, 3)
    assert set(truth.values) <= set(range(1, LENGTH + 1)) and not truth.errors.any()


def test_remote_runners_are_probed_and_lend_their_env(port):
    with pytest.raises(InputError, match="share their state"):
        weights_after(0, env=SharedWalk, num_env_runners=1)

    instance.start_private(num_cpus=1)
    try:
        settings = {"env_config": {"port": port}, "num_env_runners": 1, **ONE}
        with trained(2, env=Server, evaluation_interval=1, **settings) as algorithm:
            assert set(algorithm.progress.returns) == {LENGTH} == {mean_return(algorithm)}
    finally:
        ray.shutdown()


@pytest.mark.parametrize("env", [SharedWalk, NoisySharedWalk])
def test_several_copies_of_one_world_are_refused(env):
    with pytest.raises(InputError, match=r"share their state.*num_envs_per_env_runner=1"):
        weights_after(0, env=env)


def test_several_copies_on_one_port_are_refused(port):
    with pytest.raises(InputError, match=r"in use.*num_envs_per_env_runner=1"):
        weights_after(0, env=Server, env_config={"port": port})


@pytest.mark.parametrize("wrap", [lambda env: env, gym.Wrapper])
def test_a_creator_that_gives_one_object_serves_one_copy_only(wrap):
    only = Walk()
    with pytest.raises(InputError, match="the same env each time"):
        weights_after(0, env=lambda _: wrap(only))
    with trained(3, env=lambda _: wrap(only), evaluation_interval=1, **ONE) as algorithm:
        assert set(algorithm.progress.returns) == {LENGTH} == {mean_return(algorithm)}


class Reseeding(Walk):
    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        return super().reset(seed=seed)

    def step(self, action):
        return super().step(action + np.random.rand())


class SharingDice(Walk):
    dice = np.random.default_rng()

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            SharingDice.dice = np.random.default_rng(seed)
        return super().reset(seed=seed)

    def step(self, action):
        return super().step(action + self.dice.random())


class Unseeded(Walk):
    def reset(self, **options):
        super().reset(**options)
        self.world.place = np.random.default_rng().integers(2)
        return np.float32([self.world.place]), {}


@pytest.mark.parametrize("env", [Walk, Reseeding, SharingDice, Unseeded])
def test_separate_worlds_are_not_taken_for_one_because_of_their_dice(env):
    assert Survey(EnvSource("env", env), 0).room(certain=True) in (Room.MANY, Room.ONE)


@pytest.mark.parametrize("slots", [4, 7, 99])
def test_no_two_open_copies_have_one_index_and_few_slots_suffice(slots):
    taken = set()

    class Slot(Walk):
        def __init__(self, config):
            super().__init__()
            self.slot = range(slots)[config.vector_index]
            assert self.slot not in taken
            taken.add(self.slot)

        def close(self):
            taken.remove(self.slot)

    with trained(2, env=Slot, evaluation_interval=1) as algorithm:
        assert mean_return(algorithm) == LENGTH
        assert len(taken) == {4: 4, 7: 5, 99: 14}[slots]
    assert not taken


@pytest.mark.parametrize("hooks", [{}, {"callbacks_on_episode_end": print}])
@pytest.mark.parametrize("fault", ["construct", "close", "spaces"])
def test_every_copy_is_closed_once_whatever_fails(fault, hooks):
    built, closed = [], Counter()

    class Fragile(Walk):
        def __init__(self, config):
            super().__init__()
            self.index = config.vector_index
            if (fault, self.index) == ("construct", 2):
                raise OSError("out of licences")
            if fault == "spaces":
                self.observation_space = gym.spaces.Text(3)
            built.append(self)

        def close(self):
            closed[self] += 1
            if (fault, self.index) == ("close", 1):
                raise OSError("already gone")

    error = {"construct": OSError, "spaces": InputError}.get(fault)
    with pytest.raises(error) if error else nullcontext():
        weights_after(0, env=Fragile, **hooks)
    assert built and closed == Counter(built)


def test_endless_episodes_cost_less_to_score_than_to_train(tmp_path):
    steps = count()

    class Endless(Constant):
        def step(self, action):
            next(steps)
            return super().step(action)

    settings = {"steps": 20_000, "rollout_fragment_length": 500, "num_epochs": 1}
    with trained(10, "a2c", Endless, env_config={"ending": None}, run_dir=tmp_path, **settings):
        pass
    assert (tmp_path / "summary.json").exists()
    assert next(steps) < 2 * 20_000


@pytest.mark.parametrize("hooks", [{}, {"callbacks_on_episode_end": lambda **_: None}])
def test_long_episodes_that_do_end_are_scored_whole(hooks, caplog):
    settings = {"env_config": {"length": 300}, "steps": 32, "evaluation_duration": 2}
    with trained(0, env=Constant, **settings, **hooks) as algorithm:
        assert mean_return(algorithm) == 300
    assert "cut" not in caplog.text


class Corridor(Constant):
    """Costs 1 a step, and ends after as many as `WORLD.lengths` gives for its index."""

    def __init__(self, config):
        super().__init__(reward=-1.0)
        self.evaluated = config.vector_index >= 1

    def step(self, action):
        self.length = WORLD.lengths[self.evaluated] or np.inf
        return super().step(action)


@pytest.mark.parametrize(
    ("lengths", "scores", "best"),
    [
        ([(None, None), (60, 70)], [-50, -70], 2),  # the first cut hid every end
        ([(8, 70), (8, None)], [-70, -70], 1),  # a stuck policy does not displace one that arrives
        ([(8, 300), (8, None)], [-300, -100], 1),  # nor if that took longer than the run can afford
        ([(8, None), (60, None), (8, 40), (8, None)], [-50, -50, -40, -50], 3),
    ],
)
def test_scores_of_endless_episodes_compare_across_resumes(lengths, scores, best, tmp_path):
    settings = {"steps": 1000, "rollout_fragment_length": 64, "evaluation_duration": 1, **ONE}
    settings |= {"run_dir": tmp_path, "resume": True, "evaluation_interval": 1}
    for WORLD.lengths in lengths:
        with trained(1, "a2c", Corridor, **settings):
            pass
    assert logs.read_table(tmp_path)["eval_return_mean"].tolist() == scores
    assert checkpoint.load(tmp_path, best=True).progress["iteration"] == best


def test_no_copy_is_closed_while_others_are_in_use():
    built, closed = [], []

    class Game(Walk):
        def __init__(self):
            super().__init__()
            built.append(self)

        def step(self, action):
            assert not closed
            return super().step(action)

        def close(self):
            closed.append(self)

    with trained(2, env=Game, evaluation_interval=1) as algorithm:
        assert mean_return(algorithm) == LENGTH
    assert Counter(closed) == Counter(built)

    built.clear(), closed.clear()
    envs = open_copies(source := EnvSource("env", Game), 3, first=4)
    assert (envs.num_envs, closed) == (3, [])
    Stepper(source, 3, envs).close()
    assert Counter(closed) == Counter(built)


@pytest.mark.parametrize("dice", [np.random.default_rng, np.random.RandomState])
@pytest.mark.parametrize("room", [Room.MANY, Room.SHARED])
def test_a_generator_of_its_own_does_not_hide_whether_a_world_is_shared(dice, room):
    class Cue(Walk):
        def __init__(self):
            self.world = WORLD if room is Room.SHARED else SimpleNamespace()
            self.dice = dice()

        def reset(self, **_):
            self.world.cue = self.dice.random() < 0.5
            return np.float32([self.world.cue]), {}

        def step(self, action):
            reward = float(action == self.world.cue)
            return self.reset()[0], reward, False, False, {}

    assert Survey(EnvSource("env", Cue), 0).room(certain=True) is room


@pytest.mark.parametrize("certain", [False, True])
@pytest.mark.parametrize("period", [2, 3, 4])
def test_a_shared_cycle_of_starts_is_no_shared_world(period, certain, caplog):
    starts = cycle(range(period))

    class RoundRobin(Constant):
        def reset(self, **options):
            self.length, self.reward = 99, next(starts)
            return super().reset(**options)

    assert Survey(EnvSource("env", RoundRobin), 0).room_beside(1 + certain) is Room.ONE
    assert ("unknown whether its copies" in caplog.text) == certain


class Levels(Walk):
    def __init__(self):
        super().__init__()
        self.level, self.stats = 0, {"steps": 0}

    def reset(self, **options):
        self.level += 1
        return super().reset(**options)[0] + self.level, {}

    def step(self, action):
        self.stats["steps"] += 1
        return super().step(action)


class Filtered(gym.ObservationWrapper):
    def __init__(self):
        super().__init__(Walk())
        self.obs_filter = Walk()  # any object whose repr hides what it holds
        self.obs_filter.part = Walk()
        self.obs_filter.part.level = 0.0

    def observation(self, observation):
        part = self.obs_filter.part
        part.level += 0.1 * (observation[0] - part.level)
        return observation - part.level


def test_a_statistic_is_refused_only_if_it_changes_what_is_seen():
    assert Survey(EnvSource("env", Levels), 0).room() is Room.MANY
    with pytest.raises(InputError, match=r"running statistics \(obs_filter\)"):
        Survey(EnvSource("env", Filtered), 0).room()


@pytest.mark.parametrize("hooks", [{}, {"callbacks_on_episode_end": lambda **_: None}])
def test_an_env_keeps_the_grad_mode_that_it_set_to_itself(hooks):
    class Modelled(Constant):
        def __init__(self):
            super().__init__()
            torch.set_grad_enabled(False)
            self.net = torch.nn.Linear(1, 1)

        def observe(self):
            return self.net(torch.zeros(1)).numpy()

    with trained(2, env=Modelled, evaluation_interval=1, **hooks):
        assert torch.is_grad_enabled()


def test_a_classes_own_max_episode_steps_need_be_no_number():
    class Automatic(Walk):
        def __init__(self, max_episode_steps):
            super().__init__()

    with trained(0, env=Automatic, env_config={"max_episode_steps": "auto"}) as algorithm:
        assert mean_return(algorithm) == LENGTH
