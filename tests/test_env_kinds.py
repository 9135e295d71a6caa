"""Envs as people write and name them: each trains truly, or is refused with its cause."""

import json
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from helpers import sets, trained, ugtc, weights_after
from toy_envs import AnySpaces, Constant, Follow, Growing, unit_box

from rllib_ugtc import UGTC, InputError
from rllib_ugtc.agent.calibration.truth import sampled_values
from rllib_ugtc.envs.source import EnvSource
from rllib_ugtc.envs.stepper import Stepper
from rllib_ugtc.runs import checkpoint, folder
from rllib_ugtc.sampling.evaluation import shortfall
from rllib_ugtc.settings.resolve import resolve


@pytest.fixture(autouse=True)
def without_pictures(monkeypatch):
    monkeypatch.setattr(folder, "draw_curve", lambda *_: None)


def train(run, env, method="ppo", steps=32, **settings):
    name = env if ":" in env or "-v" in env else f"{__name__}:{env}"
    return ugtc("train", method, name, "--out", run, *sets(steps=steps, **settings))


def score(run, *arguments):
    outcome = ugtc("evaluate", run, "--json", *arguments)
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)["return_mean"]


class Signal(Constant):
    """Pays for naming the last bit of a timestamp."""

    observation_space = spaces.Box(0, np.inf, (1,), np.float64)

    def observe(self):
        self.bit = self.np_random.integers(2)
        return np.array([1.8e9 + 20 * self.bit])

    def step(self, action):
        self.reward = float(action == self.bit)
        return super().step(action)


def test_a_small_change_on_a_large_offset_reaches_the_policy():
    with trained(12, "ppo", Signal, rollout_fragment_length=32, lr=0.01, gamma=0.0) as algorithm:
        assert algorithm.evaluate()["env_runners"]["episode_return_mean"] == 4
        assert set(algorithm.env_runner.sample().final_observations[:, 0].tolist()) == {
            1.8e9,
            1.8e9 + 20,
        }


class Centring(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.running_mean = 0.0

    def observation(self, observation):
        self.running_mean += 0.01 * (observation - self.running_mean)
        return observation - self.running_mean


class Stretching(gym.Wrapper):
    """Divides observations and rewards by the largest so far."""

    def __init__(self, env):
        super().__init__(env)
        self.hi = np.full(2, 1e-3)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.hi = np.maximum(self.hi, np.abs([observation[0], reward]))
        return observation / self.hi[0], reward / self.hi[1], *rest


class Monitor(gym.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.mean_reward = 0.0

    def reward(self, reward):
        self.mean_reward += 0.1 * (reward - self.mean_reward)
        return reward


class CentringEachEpisode(Centring):
    def reset(self, **options):
        self.running_mean = 0.0
        return super().reset(**options)


@pytest.mark.parametrize("copies", [1, 4])
@pytest.mark.parametrize("wrapper", [gym.wrappers.NormalizeObservation, Centring, Stretching])
def test_running_statistics_outside_the_policy_are_refused(wrapper, copies):
    with pytest.raises(InputError, match="normalize_observations"):
        weights_after(0, env=lambda: wrapper(Follow()), num_envs_per_env_runner=copies)


def test_statistics_that_any_copy_has_are_not():
    def frozen():
        env = gym.wrappers.NormalizeObservation(Follow())
        env.update_running_mean = False
        return env

    assert weights_after(1, env=frozen)
    assert weights_after(1, env=lambda: Monitor(Growing()))
    assert weights_after(1, env=lambda: CentringEachEpisode(Follow()))


def test_returns_are_the_tasks_own_behind_normalised_rewards():
    with trained(1, env=Constant, wrappers=["gymnasium.wrappers:NormalizeReward"]) as algorithm:
        assert algorithm.evaluate()["env_runners"]["episode_return_mean"] == 4
        assert set(algorithm.progress.returns) == {4}
        assert (algorithm.env_runner.sample().steps.rewards != 1).all()


class Keyed(Constant):
    action_space = unit_box(1)

    def __init__(self, order="ab"):
        super().__init__()
        self.observation_space = spaces.Dict([(key, unit_box(1)) for key in order])

    def observe(self):
        return {"a": np.float32([self.time / 4]), "b": np.float32([-(self.time % 2)])}

    def step(self, action):
        self.reward = action.item()
        return super().step(action)


def test_dict_keys_in_another_order_are_scored_alike_and_not_trained_on(tmp_path):
    train(tmp_path, "Keyed", lr=0.05)
    assert score(tmp_path, "--set", "env_config.order=ba") == score(tmp_path) != 0
    with pytest.raises(InputError, match="keys in that order"):
        UGTC.from_checkpoint(tmp_path, env_config={"order": "ba"})


class Tidy(VectorEnv):
    """Each step ends an episode. A reset wipes the arrays that the step returned."""

    metadata = {"autoreset_mode": AutoresetMode.DISABLED}  # noqa: RUF012
    single_observation_space, single_action_space = unit_box(1), spaces.Discrete(2)

    def __init__(self, num_envs, max_episode_steps):
        self.num_envs, self.seen = num_envs, np.zeros((num_envs, 1), np.float32)
        self.rewards, self.over = np.zeros(num_envs), np.zeros(num_envs, np.int8)

    def reset(self, *, seed=None, options=None):
        self.seen[:], self.rewards[:], self.over[:] = 0, 0, 0
        return self.seen, {}

    def step(self, actions):
        self.seen[:], self.rewards[:], self.over[:] = 1, 2, 1
        return self.seen, self.rewards, self.over, np.zeros_like(self.over), {}


class OldStep(Constant):
    def step(self, action):
        return super().step(action)[:4]


gym.register("Tidy-v0", Constant, vector_entry_point=Tidy)
gym.register("OldStep-v0", OldStep, max_episode_steps=9)


def test_a_batch_may_clear_its_arrays_when_it_resets():
    stepper = Stepper(EnvSource.find("Tidy-v0", {}), 3)
    stepper.reset([1, 2, 3])
    step = stepper.step(np.zeros((3, 1)))
    assert step.terminated.all() and (step.rewards == 2).all() and step.reached.all()
    assert stepper.take_finished().returns == [2, 2, 2]


def test_a_batch_that_takes_other_arguments_gives_way_to_single_envs():
    with trained(1, env="Tidy-v0", env_config={"length": 3}) as algorithm:
        assert set(algorithm.progress.returns) == {3}


class Odd(Constant):
    """In every other step, it puts `value` in place of its observation or its reward."""

    def __init__(self, part, value, space=None):
        super().__init__()
        self.part, self.value = part, value
        self.observation_space = space or self.observation_space

    def observe(self):
        return self.observation_space.sample()

    def step(self, action):
        result = list(super().step(action))
        if action:
            result[("observation", "reward").index(self.part)] = self.value
        return tuple(result)


@pytest.mark.parametrize(
    ("part", "value"),
    [
        ("reward", np.ones(1)),
        ("reward", [1]),
        ("reward", torch.ones((), requires_grad=True)),
        ("observation", 0.5),
        ("observation", torch.ones(1, requires_grad=True)),
    ],
)
def test_a_number_may_come_in_any_form(part, value):
    with trained(1, env=lambda: Odd(part, value)) as algorithm:
        assert set(algorithm.progress.returns) == {4}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("reward", np.ones(2)), r"reward=array\(\[1., 1.\]\); it must be a single float"),
        (("reward", None), "reward=None"),
        (("observation", np.ones(2)), r"shape \(2,\), but its space has \(1,\)"),
        (("observation", None), "observation is None"),
        (("observation", {}, spaces.Dict(a=unit_box(1))), r"observation\['a'\] is missing"),
        (("observation", 0.5, spaces.Discrete(2)), "fractions"),
    ],
)
def test_what_is_no_number_or_does_not_fit_is_named(arguments, cause):
    with pytest.raises(InputError, match=cause):
        weights_after(1, env=lambda: Odd(*arguments))


def test_a_registered_env_with_four_results_exits_2(tmp_path):
    outcome = train(tmp_path, "OldStep-v0")
    assert outcome.status == 2 and "terminated, truncated, info" in outcome.err


def test_an_action_of_no_dimensions_arrives_as_an_array():
    class Strict(AnySpaces):
        def step(self, action):
            assert (type(action), action.dtype) == (np.ndarray, np.float32)
            return super().step(action)

    assert weights_after(1, env=Strict, env_config={"actions": spaces.Box(0, 1, ())})


def make_constant(length=4):
    return Constant(length)


@pytest.mark.parametrize(
    ("creator", "config"),
    [
        (lambda: Constant(3), {}),
        (lambda anything: Constant(anything["n"]), {"n": 3}),
        (lambda config=None: Constant(config.vector_index * 0 + 3), {}),
        (lambda options=None: Constant(options["n"]), {"n": 3}),
        (lambda *arguments: Constant(arguments[0]["n"]), {"n": 3}),
        (lambda length, reward: Constant(length, reward=reward), {"length": 3, "reward": 1}),
        (make_constant, {"length": 3}),
        (partial(gym.make, "ToyConstant-v0"), {"length": 3}),
        (partial(Constant, 3), {}),
    ],
)
def test_a_creator_gets_env_config_as_its_signature_asks(creator, config):
    assert EnvSource("creator", creator, config).one().unwrapped.length == 3


def test_a_saved_function_is_called_only_when_it_is_named_again(tmp_path, monkeypatch):
    monkeypatch.setattr(sampled_values, "__defaults__", (4, 2))  # states and branches
    name = f"{__name__}:make_constant"
    assert train(tmp_path, name, "lt-a2c", 320, gamma=0.0, **{"env_config.length": 3}).status == 0
    for command in (["evaluate"], ["calibrate"], ["resume", "--steps", 352]):
        refused = ugtc(*command, tmp_path)
        assert refused.status == 2 and f"--env {name}" in refused.err
        assert ugtc(*command, tmp_path, "--env", name).status == 0
    assert score(tmp_path, "--env", name) == 3
    with pytest.raises(InputError, match="name it again"):
        UGTC.from_checkpoint(tmp_path)


class Scaled(gym.RewardWrapper):
    def __init__(self, env, factor=2, offset=0):
        super().__init__(env)
        self.reward = lambda reward: factor * reward + offset


def test_wrappers_apply_innermost_first_and_are_saved(tmp_path):
    wrappers = [
        {f"{__name__}:Scaled": {"offset": 1}},
        f"{__name__}:Scaled",
        {"gymnasium.wrappers:TimeLimit": {"max_episode_steps": 5}},
    ]
    assert train(tmp_path, "CartPole-v1", wrappers=json.dumps(wrappers)).status == 0
    assert json.loads((tmp_path / "summary.json").read_text())["eval_return_mean"] == 30
    assert score(tmp_path) == 30
    assert score(tmp_path, "--set", f"wrappers={json.dumps(wrappers[1:])}") == 10


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("logging:FileHandler", "no subclass of gymnasium.Wrapper"),
        ("gymnasium.wrappers:TimeLimt", "did you mean 'TimeLimit'"),
        ("gymnasium.wrappers:TimeLimit", "max_episode_steps"),
        ("gymnasium.wrappers:ClipAction", "does not fit CartPole-v1"),
    ],
)
def test_a_wrapper_that_cannot_work_exits_2(entry, cause, tmp_path):
    outcome = train(tmp_path, "CartPole-v1", wrappers=json.dumps([entry]))
    assert outcome.status == 2 and cause in outcome.err


@pytest.mark.parametrize("setting", ["wrappers", "encoder"])
def test_a_run_brings_no_wrapper_or_encoder_of_its_own(setting, tmp_path, monkeypatch):
    run, name = tmp_path / "run", "run.brought:Thing"
    train(run, "toy_envs:Constant")
    (run / "brought.py").write_text("raise SystemExit(7)")
    file = checkpoint.series(run)[0]
    saved = checkpoint.load(file)
    value = (name,) if setting == "wrappers" else name
    saved.settings = saved.settings.model_copy(update={setting: value})
    checkpoint.save(saved, file)
    monkeypatch.syspath_prepend(tmp_path)
    for command in ("evaluate", "calibrate"):
        outcome = ugtc(command, run)
        assert outcome.status == 2 and "brings its code" in outcome.err, outcome.err


class Linear(torch.nn.Linear):
    def __init__(self, space):
        super().__init__(space.shape[0], 3)


def test_the_commands_import_a_saved_encoder(tmp_path):
    assert train(tmp_path, "toy_envs:Constant", encoder=f"{__name__}:Linear").status == 0
    assert score(tmp_path) == 4


class Coin(Constant):
    """Each step costs 1, until the hidden side is called."""

    def reset(self, **options):
        result = super().reset(**options)
        self.side = self.np_random.integers(2)
        return result

    def step(self, action):
        self.time += 1
        return self.observe(), -1.0, action == self.side, self.time == 60, {}


def test_a_policy_that_needs_chance_is_pointed_out_and_can_be_scored_with_it(tmp_path):
    trained_ = train(tmp_path, "Coin", steps=128, evaluation_duration=30)
    assert "--explore" in trained_.out + trained_.err
    assert "--explore" in ugtc("evaluate", tmp_path).err
    assert score(tmp_path) < -15 and -3 < score(tmp_path, "--explore") < -1
    assert score(tmp_path, "--explore") == score(tmp_path, "--set", "evaluation_explore=true")


def test_a_score_within_trainings_spread_is_not_pointed_out():
    assert shortfall(resolve({}), 420, 30, [500] * 80 + [300] * 20) is None


def test_evaluate_takes_a_changed_env_and_prints_a_tiny_score(tmp_path):
    train(tmp_path, "toy_envs:Constant")
    assert ": 1e-05 ± 0 " in ugtc("evaluate", tmp_path, "--set", "env_config.reward=2.5e-6").out
    for change, cause in (("lr=1", "no bearing"), ("env=CartPole-v1", "does not fit")):
        outcome = ugtc("evaluate", tmp_path, "--set", change)
        assert outcome.status == 2 and cause in outcome.err
