"""What the release of format 1 began goes on with the values that it had, through every door.

That release made fixtures/sweep_format_1.zip. Of its three seeds, the first is finished, the
second is saved at 64 of 128 steps (and by `save_to_path`, in `saved`), and the third has not begun.
"""

import csv
import json
import math
import shutil

import pytest
from helpers import TESTS, running, same, ugtc, weights
from ray.rllib.algorithms.algorithm import Algorithm
from safetensors import safe_open

from rllib_ugtc import UGTC, InputError, UGTCConfig, load_agent
from rllib_ugtc.runs import checkpoint, folder, versions
from rllib_ugtc.settings.reading import read_mapping, to_yaml
from rllib_ugtc.tune.manifest import Manifest
from rllib_ugtc.tune.plan import plan
from rllib_ugtc.tune.planner import Planner
from rllib_ugtc.tune.report import write_report
from rllib_ugtc.tune.stages import Training
from rllib_ugtc.tune.storage import Storage
from rllib_ugtc.tune.sweep_file import SweepFile

KEPT = versions.format_1_values("ppo")


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "draw_curve", lambda *_: None)
    shutil.unpack_archive(TESTS / "fixtures/sweep_format_1.zip", tmp_path)
    return tmp_path / "sweep"


@pytest.fixture
def run(sweep):
    return sweep / "Pendulum-v1/ppo/seed1"


def config_of(sweep, **more):
    """As a script of that time would make it."""
    given = read_mapping(sweep / "sweep.yaml")["settings"] | {"seed": 1, "steps": 128} | more
    return UGTCConfig("ppo").environment("Pendulum-v1").update_from_dict(given)


def is_as_it_was(settings):
    return settings.as_dict().items() >= KEPT.items()


def test_every_door_leads_to_the_same_next_weights(sweep, run):
    def restored(how):
        algorithm = config_of(sweep).build_algo()
        getattr(algorithm, how)(str(sweep / "saved"))
        return algorithm

    assert not is_as_it_was(config_of(sweep).settings)
    doors = [
        lambda: UGTC.from_checkpoint(run),
        lambda: Algorithm.from_checkpoint(str(sweep / "saved")),
        lambda: restored("restore_from_path"),
        lambda: restored("restore"),  # Tune's
        lambda: config_of(sweep, run_dir=run, resume=True).build_algo(),
    ]
    found = []
    for door in doors:
        with running(door()) as algorithm:
            assert is_as_it_was(algorithm.settings) and algorithm.episodes_restored
            assert algorithm.train()["timesteps_total"] == 96
            found.append(weights(algorithm))
    assert all(same(found[0], other) for other in found)
    with running(doors[-1]()) as algorithm:  # and again, now that it is saved in the new format
        assert is_as_it_was(algorithm.settings) and algorithm.progress.env_steps == 96


@pytest.mark.parametrize("saved", [True, False])
@pytest.mark.parametrize("command", [True, False])
def test_resuming_keeps_them_with_or_without_a_checkpoint(sweep, run, saved, command):
    if not saved:
        shutil.rmtree(run / "checkpoints")
    if command:
        assert ugtc("resume", run).status == 0
    else:
        with running(config_of(sweep, run_dir=run, resume=True).build_algo()) as algorithm:
            algorithm.train()
    assert is_as_it_was(load_agent(run).settings)
    assert read_mapping(run / "config.yaml").items() >= KEPT.items()


def test_its_config_repeats_it(run, tmp_path):
    flags = "--config", run / "config.yaml", "--out", tmp_path / "again"
    assert ugtc("train", "ppo", "Pendulum-v1", *flags).status == 0
    assert is_as_it_was(load_agent(tmp_path / "again").settings)


def test_a_value_that_is_given_holds_or_is_refused(sweep, run):
    with running(config_of(sweep, target_kl=0.5).build_algo()) as algorithm:
        algorithm.restore_from_path(run)
        assert algorithm.changes["target_kl"] == (None, 0.5)
    with (
        running(config_of(sweep, observation_outliers="compress").build_algo()) as algorithm,
        pytest.raises(InputError, match="observation_outliers is clip there"),
    ):
        algorithm.restore_from_path(run)


def test_a_half_done_sweep_ends_with_trials_that_compare(sweep):
    for _ in range(2):  # the second time, the manifest is this release's
        file = SweepFile.read(sweep / "sweep.yaml")
        manifest = Manifest(Storage(str(sweep)), file, plan(file))
        manifest.restore()
        planner = Planner(manifest)
        manifest.save()
        trial, stage = planner.take()
        planner.record(trial, Training(stage, manifest.storage).advance(math.inf))
    assert planner.is_over
    assert all(is_as_it_was(load_agent(run).settings) for run in sweep.glob("*/ppo/seed?"))
    assert write_report(str(sweep)) == str(sweep / "report.html")  # in place of that release's
    assert "3 of 3 trials finished" in (sweep / "report.md").read_text()


def test_a_report_does_not_pool_it_with_runs_under_the_new_defaults(sweep, tmp_path):
    old, new = (shutil.copytree(sweep / "Pendulum-v1/ppo/seed0", tmp_path / "r" / n) for n in "ab")
    defaults = {name: getattr(config_of(sweep).settings, name) for name in KEPT}
    (new / "config.yaml").write_text(to_yaml(read_mapping(old / "config.yaml") | defaults))
    write_report(str(tmp_path / "r"))
    with (tmp_path / "r/report_scores.csv").open() as file:
        variants = sorted(row["variant"] for row in csv.DictReader(file))
    assert len(variants) == 2 and "observation_outliers=clip" in variants[1]


def test_the_new_header_is_strict_json(tmp_path):
    with running(UGTCConfig("ppo").environment("CartPole-v1").build_algo()) as algorithm:
        saved = algorithm.snapshot()
    saved.progress["best_return"] = -math.inf
    checkpoint.save(saved, file := tmp_path / "file")
    with safe_open(file, "numpy") as opened:
        json.loads(opened.metadata()["content"], parse_constant=pytest.fail)
    found = checkpoint.load(file)
    assert found.observation_space["low"] == saved.observation_space["low"]
    assert found.progress["best_return"] == -math.inf
