"""Sweeps, and the Algorithm in a plain Tuner, on one Ray instance of two CPUs."""

import json
import random
import sys
from pathlib import Path

import pytest
import ray
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

from rllib_ugtc import UGTC, InputError, UGTCConfig, load_agent
from rllib_ugtc.cli.sweeping import sweep
from rllib_ugtc.rllib import instance
from rllib_ugtc.runs.logs import read_table
from rllib_ugtc.settings.reading import to_yaml

TINY = {
    "num_envs_per_env_runner": 1,
    "rollout_fragment_length": 16,
    "num_epochs": 1,
    "evaluation_duration": 2,
}
ENVS = """
import os, pathlib
from gymnasium.envs.classic_control import CartPoleEnv

class Spy(CartPoleEnv):
    def __init__(self, notes, fault=None):
        super().__init__()
        self.notes, self.fault, self.steps = pathlib.Path(notes), fault, 0

    def reset(self, **options):  # the driver builds one too, as a check, and never runs it
        (self.notes / f"pid{os.getpid()}").touch()
        return super().reset(**options)

    def step(self, action):
        self.steps += 1
        if self.steps > 20 and self.fault and not (self.notes / "mended").exists():
            if self.fault == "move":
                (self.notes / "mended").touch()
                (self.notes / "out").rename(self.notes / "moved")
                return super().step(action)
            if self.fault == "raise":
                raise KeyError("no such door")
            if self.fault == "die once":
                (self.notes / "mended").touch()
            os._exit(1)
        return super().step(action)
"""


@pytest.fixture(scope="module", autouse=True)
def two_cpus(tmp_path_factory):
    (modules := tmp_path_factory.mktemp("modules")).joinpath("sweep_spy.py").write_text(ENVS)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(modules)
        patch.setenv("PYTHONPATH", str(modules), prepend=":")
        ray.shutdown()
        instance.start_private(num_cpus=2)
        yield
        ray.shutdown()
    sys.modules.pop("sweep_spy", None)


def run(folder, out=None, settings=(), **keys):
    settings = TINY | {"env_config": {"notes": str(folder)}} | dict(settings)
    typed = {"methods": "ppo", "envs": "sweep_spy:Spy", "steps": 64, "settings": settings}
    (folder / "my.yaml").write_text(to_yaml(typed | keys))
    sweep(folder / "my.yaml", out or str(folder / "out"))


def listed(folder):
    return json.loads((folder / "out/sweep.json").read_text())["trials"]


def test_generations_of_pbt_behind_a_uri_share_two_actors(tmp_path, capsys):
    search = {"lr": {"loguniform": [1e-4, 1e-2]}}
    keys = {"search": search, "scheduler": "pbt", "num_samples": 2, "generations": 4}
    run(tmp_path, f"file://{tmp_path}/out", **keys)
    assert len(list(tmp_path.glob("pid*"))) <= 2
    assert [entry["variant"] for entry in listed(tmp_path)] == ["#0", "#1"]
    for entry in listed(tmp_path):
        folder = tmp_path / "out" / entry["folder"]
        assert read_table(folder)["env_steps"].tolist() == [16, 32, 48, 64]
        assert load_agent(folder).settings.lr == entry["settings"]["lr"]
    assert "best setting" in capsys.readouterr().out
    assert (tmp_path / "out/report.html").is_file()


def test_failed_trials_are_named_and_run_again_the_next_time(tmp_path, capsys):
    keys = {"search": {"env_config.fault": [None, "raise", "die"]}, "max_failures": 0}
    with pytest.raises(SystemExit, match="not complete"):
        run(tmp_path, **keys)
    sound, raised, died = (entry["folder"] for entry in listed(tmp_path))
    failures = [line for line in capsys.readouterr().err.splitlines() if line.startswith("failed")]
    assert len(failures) == 2
    assert any(raised in line and "no such door" in line for line in failures)
    assert any(died in line and "process died" in line for line in failures)
    assert "sweep_spy.py" in (tmp_path / "out" / raised / "error.txt").read_text()
    assert (tmp_path / "out/report.html").is_file()

    summary = (tmp_path / "out" / sound / "summary.json").read_text()
    (tmp_path / "mended").touch()
    run(tmp_path, **keys)
    assert (tmp_path / "out" / sound / "summary.json").read_text() == summary
    assert not list(tmp_path.rglob("error.txt"))


def test_a_trial_whose_process_dies_is_retried(tmp_path):
    run(tmp_path, settings={"env_config.fault": "die once", "checkpoint_seconds": 1e-9})
    assert len(list(tmp_path.glob("pid*"))) == 2
    assert read_table(tmp_path / "out/sweep_spy.Spy/ppo/seed0")["env_steps"].tolist() == [
        *(16, 32, 48, 64)
    ]


def test_a_sweep_whose_folder_is_moved_stops_and_goes_on_there(tmp_path):
    keys = {"settings": {"env_config.fault": "move"}, "seeds": 2, "max_concurrent_trials": 1}
    with pytest.raises(OSError, match=f"go on with --out {tmp_path}/moved"):
        run(tmp_path, **keys)
    assert not (tmp_path / "out").exists()
    assert len(list(tmp_path.glob("moved/**/summary.json"))) == 1
    run(tmp_path, str(tmp_path / "moved"), **keys)
    assert len(list(tmp_path.glob("moved/**/summary.json"))) == 2


def test_trials_with_remote_runners_give_their_cpus_back(tmp_path):
    run(tmp_path, seeds=2, settings={"num_env_runners": 1})
    assert len(list(tmp_path.rglob("summary.json"))) == 2


def test_impossible_resources_are_refused(tmp_path):
    with pytest.raises(InputError, match="needs 3 CPU, and Ray has 2"):
        run(tmp_path, search={"num_env_runners": [0, 2]})
    assert not list(tmp_path.rglob("config.yaml"))


def test_storage_that_workers_do_not_see_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"^node \S+ does not see .* mock:///out"):
        run(tmp_path, "mock:///out")  # each process has its own


def fit(folder, space, iterations, **options):
    return tune.Tuner(
        UGTC,
        param_space=space,
        tune_config=tune.TuneConfig(**options),
        run_config=tune.RunConfig(
            storage_path=str(folder),
            stop={"training_iteration": iterations},
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=True),
            verbose=0,
        ),
    ).fit()


def rate(metrics):
    return metrics["learners"]["default_policy"]["lr"]


def test_a_tuner_takes_a_config_that_holds_distributions(tmp_path):
    config = UGTCConfig("ugtc-ppo").environment("CartPole-v1").training(**TINY)
    config.training(lr=tune.grid_search([1e-4, 1e-3]), gamma=tune.uniform(0.8, 0.9))
    results = fit(tmp_path, config, 2)
    assert not results.errors
    assert sorted(rate(result.metrics) for result in results) == [1e-4, 1e-3]
    for result in results:
        assert result.metrics["num_env_steps_sampled_lifetime"] == 32
        assert 0.8 <= load_agent(result.checkpoint.path).settings.gamma <= 0.9
        assert list(Path(result.path).glob("events.out.tfevents*"))


def test_a_tuner_refuses_an_unknown_key(tmp_path):
    with pytest.raises(Exception, match="did you mean 'gamma'"):
        fit(tmp_path, {"env": "CartPole-v1", "gama": tune.choice([0.9])}, 1)


def test_tunes_own_pbt_changes_the_settings_of_a_flat_dict(tmp_path):
    random.seed(0)
    scheduler = PopulationBasedTraining(
        time_attr="training_iteration",
        perturbation_interval=2,
        hyperparam_mutations={"lr": tune.uniform(0.01, 0.02)},
        resample_probability=1.0,
        synch=True,
    )
    space = TINY | {"method": "a2c", "env": "CartPole-v1", "lr": tune.grid_search([1e-4, 1e-3])}
    results = fit(tmp_path, space, 3, scheduler=scheduler, metric="timesteps_total", mode="max")
    assert not results.errors
    kept, changed = sorted(results, key=lambda result: result.config["lr"])
    assert rate(kept.metrics) <= 1e-3
    assert rate(changed.metrics) == changed.config["lr"] >= 0.01
    assert changed.metrics["num_env_steps_sampled_lifetime"] == 48
