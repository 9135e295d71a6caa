"""Slips that must end in a message, and never in a wrong result or a lost file."""

import json

import pytest
import torch
from helpers import sets, small_config, trained, ugtc
from toy_envs import Constant

from rllib_ugtc import InputError
from rllib_ugtc.core.acceleration import kernels
from rllib_ugtc.envs.source import EnvSource
from rllib_ugtc.settings.resolve import resolve


class Windowed(Constant):
    def __init__(self, context_length=4, size=1):
        super().__init__()
        self.given = context_length, size


class OldStep(Constant):
    def step(self, action):
        return super().step(action)[:4]


class OldReset(Constant):
    def reset(self, **options):
        return super().reset(**options)[0]


class Unseedable(Constant):
    def reset(self):
        return super().reset()


class Demanding(Constant):
    def __init__(self, prices):
        super().__init__()


class Spaceless(Constant):
    def __init__(self):
        pass

    @property
    def observation_space(self):
        raise AttributeError


def test_a_parameter_that_only_sounds_like_a_config_gets_its_own_value():
    assert EnvSource("w", Windowed, {"context_length": 8, "size": 5}).one().given == (8, 5)
    assert EnvSource("w", Windowed).one().given == (4, 1)


@pytest.mark.parametrize(
    ("env", "mend"),
    [
        ("OldStep", "terminated, truncated, info"),
        ("OldReset", "(observation, info)"),
        ("Unseedable", "seed=None"),
        ("Demanding", "'prices'"),
        ("Spaceless", "no observation_space"),
    ],
)
def test_an_env_that_breaks_gymnasiums_rules_exits_2(tmp_path, env, mend):
    outcome = ugtc("train", "ppo", f"{__name__}:{env}", "--out", tmp_path, *sets(steps=32))
    assert outcome.status == 2 and mend in outcome.err and "Traceback" not in outcome.err


@pytest.mark.parametrize(
    ("settings", "mend"),
    [
        ({"lr": [[0, 3e-4], [1.0, 0]]}, "100%"),
        ({"lr": [[0, 3e-4], [0.5, 1e-4], [1000, 0]]}, "100%"),
        ({"method": "ugtc-ppo", "gate_constant": 0.9}, "gate=constant"),
    ],
)
def test_a_setting_that_would_silently_mean_something_else_is_refused(settings, mend):
    with pytest.raises(InputError, match=mend):
        resolve(settings)


def test_entries_of_env_config_add_up():
    assert resolve({"env_config.b": 2, "env_config": {"a": 1}}).env_config == {"a": 1, "b": 2}
    config = small_config().environment(env_config={"a": 1}).environment(env_config={"b": 2})
    assert config.settings.env_config == {"a": 1, "b": 2}


@pytest.mark.parametrize(("limit", "warned"), [(5, True), (50, False)])
def test_evaluation_says_when_it_cuts_episodes(caplog, limit, warned):
    settings = {"env_config": {"length": 10}, "evaluation_max_episode_steps": limit}
    with trained(0, env=Constant, **settings) as algorithm:
        algorithm.evaluate()
    assert ("evaluation_max_episode_steps" in caplog.text) == warned


def test_the_summary_follows_training_past_the_budget(tmp_path):
    with trained(4, run_dir=tmp_path, steps=32):
        pass
    assert json.loads((tmp_path / "summary.json").read_text())["env_steps"] == 128


def test_resume_does_not_adopt_a_folder_that_is_no_run(tmp_path):
    (tmp_path / "config.yaml").write_text("mine: true\n")
    with pytest.raises(InputError, match="not empty"):
        small_config(run_dir=tmp_path, resume=True).build_algo()
    assert (tmp_path / "config.yaml").read_text() == "mine: true\n"


def test_more_training_removes_the_old_policys_calibration(tmp_path):
    ugtc("train", "lt-a2c", "RandomMDP-v0", "--out", tmp_path, *sets(steps=320))
    assert ugtc("calibrate", tmp_path).status == 0 and (tmp_path / "calibration.json").exists()
    assert ugtc("resume", tmp_path, "--steps", 640).status == 0
    assert not list(tmp_path.glob("calibration.*"))


def test_a_sweep_refuses_a_method_that_the_env_does_not_suit_before_it_starts(tmp_path):
    (tmp_path / "sweep.yaml").write_text("methods: [ppo, sac]\nenvs: CartPole-v1\n")
    outcome = ugtc("sweep", tmp_path / "sweep.yaml", "--out", tmp_path / "out")
    assert outcome.status == 2 and "sac needs Box actions" in outcome.err
    assert not (tmp_path / "out").exists()


def test_onednn_never_gets_a_matrix_with_gaps():
    wide = torch.arange(12.0).view(3, 4)
    assert kernels._dense(wide.T).data_ptr() == kernels._dense(wide).data_ptr() == wide.data_ptr()
    for view in (wide[:, :3], wide[:, :3].T):
        assert kernels._dense(view).is_contiguous() and torch.equal(kernels._dense(view), view)


def test_a_typed_switch_may_leave_a_files_setting_idle(tmp_path):
    (file := tmp_path / "base.yaml").write_text("gate_sharpness: 3\n")
    command = "train", "ugtc-a2c", "CartPole-v1", "--config", file, "--out", tmp_path / "run"
    assert ugtc(*command, *sets(steps=32, gate="constant", gate_sharpness=4)).status == 2
    assert ugtc(*command, *sets(steps=32, gate="constant")).status == 0
