"""Searches and resumption, with the stages run one by one in this process."""

import json
import math

import numpy as np
import pytest

from rllib_ugtc.errors import InputError
from rllib_ugtc.runs import checkpoint
from rllib_ugtc.runs.logs import read_table
from rllib_ugtc.settings.reading import parse_yaml, read_mapping, to_yaml
from rllib_ugtc.tune import display
from rllib_ugtc.tune.manifest import Manifest
from rllib_ugtc.tune.plan import Candidate, plan
from rllib_ugtc.tune.planner import Planner
from rllib_ugtc.tune.stages import Standing, Training
from rllib_ugtc.tune.storage import Storage
from rllib_ugtc.tune.sweep_file import SweepFile

BASE = {"methods": "ppo", "envs": "CartPole-v1", "seeds": 2, "steps": 900}
TINY = {
    "num_envs_per_env_runner": 2,
    "rollout_fragment_length": 16,
    "num_epochs": 1,
    "evaluation_duration": 2,
}
LR = {"lr": {"loguniform": [1e-5, 1e-1]}}


def begin(out, **keys):
    file = SweepFile.parse(BASE | keys)
    manifest = Manifest(Storage(str(out)), file, plan(file))
    manifest.restore()
    planner = Planner(manifest)
    manifest.save()
    return planner


def pretend(score):
    """Stages that train nothing, and leave a summary with `score(settings)`."""

    def run(stage, storage):
        if (value := score(stage.settings)) is None:
            return Standing(0, error="boom")
        summary = {"env_steps": stage.until, "eval_return_mean": value}
        storage.write(f"{stage.folder}/config.yaml", to_yaml(stage.settings.as_dict()).encode())
        storage.write(f"{stage.folder}/summary.json", json.dumps(summary).encode())
        return Standing(stage.until, value)

    return run


def train(stage, storage):
    return Training(stage, storage).advance(math.inf)


def drive(planner, run, limit=math.inf):
    stages = []
    while len(stages) < limit and (taken := planner.take()):
        planner.record(taken[0], run(taken[1], planner.manifest.storage))
        stages.append(taken[1])
    assert planner.is_over or len(stages) == limit
    return stages


def near_target(settings):
    """Best at lr=1e-3 in the mean over seeds 0 and 1; seed 0 alone would choose the largest."""
    exponent = math.log10(settings.lr)
    return -((exponent + 3) ** 2) + (-1) ** settings.seed * 10 * exponent


@pytest.mark.parametrize("scheduler", [{}, {"scheduler": "asha", "rungs": 2}])
def test_the_mean_over_seeds_wins_and_not_the_luckiest_run(tmp_path, scheduler):
    planner = begin(tmp_path, search={"lr": [1e-1, 1e-3, 1e-5]}, **scheduler)
    drive(planner, pretend(near_target))
    (arm,) = planner.arms
    assert max(arm.trials, key=lambda trial: trial.score).settings.lr != 1e-3
    assert arm.ranking()[0].values == {"lr": 1e-3}
    with (screen := display.console()).capture() as shown:
        screen.print(display.table([arm]))
    assert "lr=0.001" in shown.get()


def test_asha_spends_the_budget_on_the_best(tmp_path):
    rates = [10 ** (-3 - k / 4) for k in range(9)]  # the best first, so none is promoted by luck
    planner = begin(tmp_path, search={"lr": rates}, scheduler="asha")
    drive(planner, pretend(near_target))
    reached = [[t.env_steps for t in c.trials] for c in planner.arms[0].candidates]
    assert reached == [[900, 900]] + [[300, 300]] * 2 + [[100, 100]] * 6


def test_asha_takes_one_setting_to_the_end_however_few_there_are(tmp_path):
    planner = begin(tmp_path, search={"lr": [1e-5, 1e-3]}, scheduler="asha", rungs=4)
    drive(planner, pretend(near_target))
    assert [t.env_steps for t in planner.arms[0].trials] == [33, 33, 900, 900]


def test_envs_are_ranked_apart(tmp_path):
    def score(settings):
        return 1000 + settings.lr if settings.env == "CartPole-v1" else -settings.lr

    envs = ["CartPole-v1", "Pendulum-v1"]
    planner = begin(tmp_path, envs=envs, search={"lr": [1, 2, 3]}, scheduler="asha")
    drive(planner, pretend(score))
    best = [arm.ranking()[0] for arm in planner.arms]
    assert [(c.values["lr"], c.trials[0].env_steps) for c in best] == [(3, 900), (1, 900)]


def test_a_setting_with_a_failed_seed_cannot_win(tmp_path):
    def score(settings):
        return None if (settings.lr, settings.seed) == (3, 1) else settings.lr

    planner = begin(tmp_path, search={"lr": [3, 2, 1]}, scheduler="asha")
    drive(planner, pretend(score))
    assert planner.arms[0].ranking()[0].values == {"lr": 2}
    assert planner.failures == {"CartPole-v1/ppo_lr=3/seed1": "boom"}


@pytest.mark.parametrize("scheduler", [{}, {"scheduler": "asha"}])
def test_optuna_homes_in_on_the_best_mean(tmp_path, scheduler):
    def late_error(search_alg):
        keys = {"search": LR, "num_samples": 30, "search_alg": search_alg} | scheduler
        drive(planner := begin(tmp_path / search_alg, **keys), pretend(near_target))
        late = planner.arms[0].candidates[15:]
        return np.median([abs(math.log10(c.values["lr"]) + 3) for c in late])

    assert late_error("optuna") < 0.5 < late_error("random")
    listed = json.loads((tmp_path / "optuna/sweep.json").read_text())["trials"]
    assert len(listed) == 60 and len({entry["variant"] for entry in listed}) == 30


def test_settings_that_contradict_each_other_fail_only_their_own_trials(tmp_path):
    search = {
        "minibatch_size": {"choice": [16, 256]},
        "rollout_fragment_length": {"choice": [32, 2]},
    }
    planner = begin(tmp_path, search=search, search_alg="optuna", num_samples=12)
    drive(planner, pretend(lambda settings: settings.minibatch_size))
    assert planner.failures
    assert all("minibatch_size=256 exceeds" in error for error in planner.failures.values())
    assert begin(tmp_path, search=search, search_alg="optuna", num_samples=12).arms[0].ranking()


def test_pbt_moves_the_population_to_better_settings(tmp_path):
    planner = begin(tmp_path, search=LR, scheduler="pbt", num_samples=8)
    members = planner.arms[0].candidates

    def error():
        return np.median([abs(math.log10(member.values["lr"]) + 3) for member in members])

    before = error()
    drive(planner, pretend(near_target))
    assert error() < 0.5 * before
    assert sum(len(member.lineage) for member in members) == 2 * 9
    assert {trial.env_steps for trial in planner.arms[0].trials} == {900}


def test_pbt_replaces_a_member_that_fails(tmp_path):
    planner = begin(tmp_path, search=LR, scheduler="pbt", num_samples=4, generations=2)
    doomed = planner.arms[0].candidates[0].values["lr"]
    drive(planner, pretend(lambda settings: None if settings.lr == doomed else 1.0))
    assert len(planner.failures) == 2
    assert all(trial.is_done for trial in planner.arms[0].trials)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"scheduler": "asha"},
        {"search_alg": "optuna"},
        {"scheduler": "asha", "search_alg": "optuna"},
        {"scheduler": "pbt", "generations": 3},
    ],
    ids=str,
)
def test_a_search_restarted_after_every_stage_ends_as_the_uninterrupted_one(tmp_path, keys):
    keys, run = keys | {"search": LR, "num_samples": 4}, pretend(near_target)
    whole = drive(begin(tmp_path / "whole", **keys), run)
    pieces = []
    while stages := drive(begin(tmp_path / "pieces", **keys), run, limit=1):
        pieces += stages
    assert sorted(map(repr, pieces)) == sorted(map(repr, whole))


def test_additions_run_only_what_is_missing(tmp_path):
    run = pretend(lambda settings: 1.0)
    drive(begin(tmp_path), run)
    stages = drive(begin(tmp_path, seeds=3, methods=["ppo", "a2c"]), run)
    assert sorted(stage.folder.removeprefix("CartPole-v1/") for stage in stages) == [
        *("a2c/seed0", "a2c/seed1", "a2c/seed2", "ppo/seed2")
    ]
    fewer = begin(tmp_path, settings={"checkpoint_seconds": 5})
    assert fewer.is_over and fewer.manifest.left_out == 4


def test_a_seed_added_to_asha_goes_as_far_as_its_setting_went(tmp_path):
    keys = {"search": {"lr": [3, 2, 1]}, "scheduler": "asha", "rungs": 2}
    run = pretend(lambda settings: settings.lr)
    drive(begin(tmp_path, **keys), run)
    stages = drive(begin(tmp_path, **keys, seeds=3), run)
    assert [(stage.settings.seed, stage.until) for stage in stages] == [
        (2, 900),
        (2, 300),
        (2, 300),
    ]


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({}, {"settings": {"gamma": 0.5}}, "gamma is now 0.5, but .*seed0 was run with 0.98"),
        ({}, {"steps": "1k"}, "steps is now 1000"),
        ({"search": LR}, {"search_seed": 1}, "lr is now"),
        ({"search": LR}, {"scheduler": "asha"}, 'scheduler was null .* now "asha"'),
        ({"search": LR, "scheduler": "pbt"}, {"seeds": 3}, "seeds was"),
        ({"search": LR, "search_alg": "optuna"}, {"search": {"lr": {"choice": 1}}}, "search: lr"),
    ],
)
def test_changed_settings_are_refused(tmp_path, before, after, message):
    drive(begin(tmp_path, **before), pretend(near_target if before else lambda _: 0.0), limit=1)
    listed = (tmp_path / "sweep.json").read_text()
    with pytest.raises(InputError, match=f"{message}.*another --out"):
        begin(tmp_path, **before | after)
    assert (tmp_path / "sweep.json").read_text() == listed


@pytest.mark.parametrize(
    ("content", "message"), [("{", "damaged"), ('{"format_version": 2}', "newer release")]
)
def test_an_unreadable_manifest_is_refused(tmp_path, content, message):
    (tmp_path / "sweep.json").write_text(content)
    with pytest.raises(InputError, match=message):
        begin(tmp_path)


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_pbt_trains_on_from_the_donors_weights_with_the_new_settings(tmp_path, monkeypatch, scheme):
    keys = {"search": LR, "scheduler": "pbt", "num_samples": 2, "generations": 2}
    keys |= {"seeds": 1, "steps": 128, "settings": TINY}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Storage, "copy", lambda *_: 1 / 0)  # a crash between decision and copy
        drive(begin(f"{scheme}{tmp_path}", **keys), train)
    planner = begin(f"{scheme}{tmp_path}", **keys)
    donor, copy = sorted(planner.arms[0].candidates, key=lambda member: len(member.lineage))
    folders = [tmp_path / member.trials[0].folder for member in (donor, copy)]
    np.testing.assert_equal(*(checkpoint.load(folder).arrays for folder in folders))

    drive(planner, train)
    assert read_mapping(folders[1] / "config.yaml")["lr"] == copy.values["lr"] != donor.values["lr"]
    table = read_table(folders[1])
    assert table["env_steps"].tolist() == [32, 64, 96, 128]
    assert table["lr"] == pytest.approx([donor.values["lr"]] * 2 + [copy.values["lr"]] * 2)


def test_a_trial_stopped_early_is_a_whole_run_folder(tmp_path):
    keys = {"search": {"lr": [1e-3, 1e-2]}, "scheduler": "asha", "rungs": 2}
    drive(planner := begin(tmp_path, **keys, seeds=1, steps=96, settings=TINY), train)
    best, stopped = (tmp_path / c.trials[0].folder for c in planner.arms[0].ranking())
    for folder, steps in ((best, 96), (stopped, 32)):
        summary = json.loads((folder / "summary.json").read_text())
        assert (summary["env_steps"], summary["steps"]) == (steps, 96)
        assert checkpoint.load(folder, best=True).progress["env_steps"] == steps


def test_a_run_behind_a_uri_is_sent_at_each_checkpoint(tmp_path):
    planner = begin(f"file://{tmp_path}", steps=96, settings=TINY | {"checkpoint_seconds": 1e-9})
    _, stage = planner.take()
    first = Training(stage, planner.manifest.storage)
    assert first.advance(0) == Standing(32)
    assert checkpoint.load(tmp_path / stage.folder).progress["env_steps"] == 32

    second = Training(stage, planner.manifest.storage)  # as on another node, after a loss
    assert second.advance(0) == Standing(64)
    first.close()
    assert second.advance(math.inf).score is not None
    assert read_table(tmp_path / stage.folder)["env_steps"].tolist() == [32, 64, 96]


def test_calibration_can_be_added_without_training_again(tmp_path):
    keys = parse_yaml("{methods: [a2c, lt-a2c], envs: IndoorEscape-v0, seeds: 1, steps: 1024}", "")
    keys["settings"] = TINY
    drive(begin(tmp_path, **keys), train)
    run = tmp_path / "IndoorEscape-v0/lt-a2c/seed0"
    summary = (run / "summary.json").read_text()
    assert len(drive(begin(tmp_path, **keys, calibrate=True), train)) == 1
    assert list(tmp_path.rglob("calibration.json")) == [run / "calibration.json"]
    assert (run / "summary.json").read_text() == summary
    assert begin(tmp_path, **keys, calibrate=True).is_over


def test_ashas_work_for_one_result_does_not_grow_with_the_sweep(tmp_path, monkeypatch):
    planner = begin(tmp_path, search=LR, num_samples=200, seeds=1, scheduler="asha")
    means, written, mean = [], [], Candidate.mean
    monkeypatch.setattr(Candidate, "mean", lambda *a: means.append(None) or mean(*a))
    monkeypatch.setattr(Storage, "write", lambda _, name, content: written.append(name))
    stages = drive(planner, lambda stage, _: Standing(stage.until, near_target(stage.settings)))
    assert len(means) < 3 * len(stages) and written.count("sweep.json") == 1
    best = max(planner.arms[0].trials, key=lambda trial: near_target(trial.settings))
    assert best.env_steps == 900


def test_later_layers_of_env_config_win_key_by_key():
    shared = {"env_config.side": 4, "env_config": {"slip": 0.1, "max_episode_steps": 9}}
    variants = {"small": {"env_config": {"side": 3}}, "large": {"env_config": {"side": 12}}}
    keys = {"envs": "SlipperyGrid-v0", "settings": shared, "variants": variants}
    arms = plan(SweepFile.parse(BASE | keys | {"search": {"env_config.slip": [0.2]}}))
    assert [arm.trials[0].settings.env_config for arm in arms] == [
        {"side": side, "slip": 0.2, "max_episode_steps": 9} for side in (3, 12)
    ]


def test_variants_names_stay_text_that_a_terminal_only_shows(tmp_path):
    names = ["1.1", "1.10", "on", "null", "007", r'"\e[2Jred"']
    lines = [f"  {name}: {{gamma: 0.{n}}}" for n, name in enumerate(names)]
    (file := tmp_path / "my.yaml").write_text(
        "\n".join([to_yaml(BASE | {"seeds": [0]}), "variants:", *lines])
    )
    arms = plan(SweepFile.read(file))
    assert [arm.label for arm in arms] == [*names[:-1], r"\x1b[2Jred"]


def test_all_wrong_names_are_refused_at_once_and_those_that_ask_nothing_pass():
    with pytest.raises(InputError, match=r"(?s)variants: a: .*n_steps.*settings: .*gama"):
        SweepFile.parse(BASE | {"settings": {"gama": 1}, "variants": {"a": {"n_steps": 8}}})
    assert plan(SweepFile.parse(BASE | {"settings": {"num_gpus": 0}}))
