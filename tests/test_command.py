"""The command: its exit statuses, its messages, and the run folder that it leaves."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
import torch
import yaml
from helpers import TESTS, same, sets, trained, ugtc, weights_after
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_envs import Constant

from rllib_ugtc import load_agent
from rllib_ugtc.runs import checkpoint
from rllib_ugtc.settings.method import METHODS
from rllib_ugtc.settings.schema import Settings

STEPS = [32, 64, 96, 128, 160]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run = tmp_path_factory.mktemp("command") / "a run"
    settings = sets(num_epochs=2, lr=0.03, evaluation_interval=2, checkpoint_seconds=1e-9)
    flags = ["--steps", "0.15k", "--seed", 3, "--out", run, "--no-preset"]
    outcome = ugtc("train", "UGTC_ppo", "CartPole-v1", *flags, *settings)
    assert outcome.status == 0, outcome.err
    return run, outcome


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "copy")


def summary(run):
    return json.loads((run / "summary.json").read_text())


def table(run):
    with (run / "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def events(run):
    return EventAccumulator(str(run), size_guidance={"histograms": 0}).Reload()


def state(run, **options):
    return load_agent(run, **options).model.state_dict()


def test_training_shows_its_progress_and_ends_with_the_score_and_the_folder(finished):
    run, outcome = finished
    assert all(word in outcome.err for word in ("100%", "return", "steps/s", "left"))
    assert f"{summary(run)['eval_return_mean']:.1f}" in outcome.out
    assert str(run / "learning_curve.png") in outcome.out
    assert (run / "learning_curve.png").read_bytes().startswith(b"\x89PNG")


def test_the_summary_describes_the_run(run):
    found = summary(run)
    expected = {"method": "ugtc-ppo", "env": "CartPole-v1", "seed": 3, "env_steps": 160}
    assert found.items() >= expected.items()
    assert 0 < found["train_seconds"] < found["wall_seconds"]
    assert found["versions"]["torch"] == torch.__version__.partition("+")[0]


def test_the_command_trains_as_python_does(run):
    assert same(state(run), weights_after(5, seed=3, lr=0.03, steps=150))


def test_config_yaml_is_flat_and_resolved_and_repeats_the_run(finished, tmp_path):
    run, again = finished[0], tmp_path / "again"
    text = (run / "config.yaml").read_text()
    assert yaml.safe_load(text) == load_agent(run).settings.as_dict()
    assert str(run.parent) not in text
    outcome = ugtc(
        "train", "ugtc-ppo", "CartPole-v1", "--config", run / "config.yaml", "--out", again
    )
    assert outcome.status == 0
    assert same(state(again), state(run))
    assert (again / "config.yaml").read_text() == text
    assert summary(again)["eval_return_mean"] == summary(run)["eval_return_mean"]


def test_set_wins_over_the_file_and_runs_never_share_a_default_folder(tmp_path):
    (tmp_path / "mine.yaml").write_text("gamma: 0.5\nlr: 3e-4\nsteps: 1M\nseed: 7\n")
    command = "train", "a2c", "toy_envs:ToyConstant-v0", "--config", "mine.yaml", "--steps", 1
    assert [ugtc(*command, *sets(gamma=gamma)).status for gamma in (0.6, 0.7)] == [0, 0]
    found = [load_agent(run).settings for run in sorted((tmp_path / "runs").iterdir())]
    expected = [(gamma, 3e-4, 1, 7) for gamma in (0.6, 0.7)]
    assert [(s.gamma, s.lr, s.steps, s.seed) for s in found] == expected


def test_tensorboard_reads_few_tags_on_env_steps_that_equal_the_table(run):
    reader, rows = events(run), table(run)
    tags = reader.Tags()["scalars"]
    assert len(tags) < 25
    columns = {
        "gate/mean": "gate_mean",
        "gate/disagreement": "disagreement",
        "losses/policy_loss": "policy_loss",
        "losses/vf_loss": "vf_loss",
        "losses/explained_variance": "vf_explained_var",
    }
    for tag, column in columns.items():
        assert [event.step for event in reader.Scalars(tag)] == STEPS
        values = [float(row[column]) for row in rows]
        assert [event.value for event in reader.Scalars(tag)] == pytest.approx(values, rel=1e-5)
    assert [event.step for event in reader.Scalars("evaluation/return_mean")] == [64, 128, 160]


def test_the_gates_histogram_counts_every_step_and_agrees_with_its_mean(run):
    histograms = events(run).Histograms("gate/histogram")
    assert [event.step for event in histograms] == STEPS
    for event, row in zip(histograms, table(run), strict=True):
        edges, counts = event.histogram_value.bucket_limit, event.histogram_value.bucket
        assert sum(counts) == 32
        assert 0 <= np.average(edges, weights=counts) - float(row["gate_mean"]) <= edges[0]


def test_the_table_keeps_a_figure_that_first_appears_late(run):
    assert [bool(row["eval_return_mean"]) for row in table(run)] == [False, True, False, True, True]


def test_the_best_policy_is_the_one_that_scored_highest(tmp_path):
    class Peaked(Constant):
        def step(self, action):
            self.reward = rewards[0]
            return super().step(action)

    rewards, states = [1, 3, 2], []
    with trained(0, env=Peaked, run_dir=tmp_path, evaluation_interval=1) as algorithm:
        while rewards:
            algorithm.train()
            states.append(algorithm.get_module().get_state())
            rewards.pop(0)
    assert same(state(tmp_path, best=True), states[1])
    assert same(state(tmp_path), states[2])


def test_a_resume_after_a_kill_repeats_no_row_and_no_event(run):
    (run / "summary.json").unlink()
    for file in checkpoint.series(run)[:2]:
        file.unlink()
    for log in (run / "metrics.csv", *run.glob("events.*")):
        log.write_bytes(log.read_bytes()[:-9])
    assert ugtc("resume", run).status == 0
    assert [int(row["env_steps"]) for row in table(run)] == STEPS
    assert [event.step for event in events(run).Scalars("gate/mean")] == STEPS
    assert summary(run)["env_steps"] == 160


def test_a_finished_run_goes_on_only_with_a_larger_budget(run):
    before = summary(run)
    outcome = ugtc("resume", run)
    assert (outcome.status, summary(run)) == (0, before)
    assert "--steps" in outcome.out
    assert ugtc("resume", run, "--steps", 200).status == 0
    assert [int(row["env_steps"]) for row in table(run)] == [*STEPS, 192, 224]


def test_a_run_in_progress_is_not_resumed_by_another(tmp_path):
    with trained(1, run_dir=tmp_path / "busy"):
        outcome = ugtc("resume", "busy")
    assert outcome.status == 2
    assert "another process" in outcome.err


def test_evaluate_gives_the_summarys_score(run):
    score, expected = json.loads(ugtc("evaluate", run, "--json").out), summary(run)
    assert score["return_mean"] == expected["eval_return_mean"]
    assert score["return_std"] == expected["eval_return_std"]
    assert "over 3 episodes" in ugtc("evaluate", run, "--best", "--episodes", 3).out


def test_json_is_alone_on_stdout_even_if_the_env_prints(tmp_path):
    with trained(1, env="toy_envs:ToyChatty-v0") as algorithm:
        algorithm.save_to_path(tmp_path)
    score = json.loads(ugtc("evaluate", tmp_path, "--json", "--episodes", 2).out)
    assert (score["return_mean"], score["return_std"], score["episodes"]) == (4, 0, 2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train ugtc-pop CartPole-v1", "did you mean 'ugtc-ppo'"),
        ("train ppo cartpole-v1", "did you mean 'CartPole-v1'"),
        ("train ppo CartPole", "did you mean 'CartPole-v1'"),
        ("train ppo HoperBulletEnv-v0", "did you mean 'HopperBulletEnv-v0'"),
        ("train ppo Hopper-v3", "Hopper-v[45]"),
        ("train ppo no_such_module:Env-v0", "cannot import 'no_such_module'"),
        ("train ppo ./my_env.py:Env-v0", "my_env"),
        ("train ppo toy_envs:ToyFolow-v0", "did you mean 'ToyFollow-v0'"),
        ("train ppo CartPole-v1 --set gama=0.9", "did you mean 'gamma'"),
        ("train ppo CartPole-v1 --set gamma", "KEY=VALUE"),
        ("train ppo CartPole-v1 --set gamma=2", "gamma=2"),
        ("train ppo CartPole-v1 --set fcnet_hiddens=[64,", "not valid YAML"),
        ("train ppo CartPole-v1 --set use_sde=true", "needs Box actions"),
        ("train ppo CartPole-v1 --set env_config={gravity:1}", "env_config"),
        ("train ppo CartPole-v1 --set env_config={'max_episode_steps':0}", "count of steps"),
        ("train ppo CartPole-v1 --seed 1 --set seed=2", "keep one"),
        ("train ppo CartPole-v1 --steps lots", "steps='lots'"),
        ("train ppo CartPole-v1 --config nowhere.yaml", "cannot read nowhere.yaml"),
        ("train ppo CartPole-v1 --stpes 5", "--steps"),
        ("train ppo", "(?i)env"),
        ("evaluate nowhere", "nowhere does not exist"),
        ("evaluate . --episodes 0", "--episodes"),
        ("resume .", "not a run folder"),
    ],
)
def test_a_mistake_exits_2_with_the_mend_before_anything_is_written(line, message, tmp_path):
    outcome = ugtc(*line.split())
    assert (outcome.status, outcome.out) == (2, "")
    assert re.search(message, re.sub(r"\x1b\[[\d;]*m", "", outcome.err))
    assert not list(tmp_path.iterdir())


def test_a_file_from_windows_works_under_a_name_with_spaces_and_accents(tmp_path):
    lines = ['steps: "0.03k"', "lr: 3e-4", "fcnet_hiddens: 8", "fcnet_activation: ReLU"]
    lines += ["rollout_fragment_length: 4", 'env_config: {max_episode_steps: "1e1"}']
    (tmp_path / "mes réglages.yaml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    flags = "--config", "mes réglages.yaml", "--out", "un essai é"
    assert ugtc("train", "a2c", "Pendulum-v1", *flags).status == 0
    found = load_agent("un essai é").settings
    assert (found.steps, found.lr, found.fcnet_hiddens) == (30, 3e-4, (8,))
    assert (found.fcnet_activation, summary(tmp_path / "un essai é")["eval_length_mean"]) == (
        "relu",
        10,
    )


@pytest.mark.parametrize("text", ["env_config:\n\tside: 3\n", "lr:\xa00.1\ngamma: 0.9\n"])
def test_a_space_that_is_none_is_named(tmp_path, text):
    (tmp_path / "mine.yaml").write_text(text, encoding="utf-8")
    outcome = ugtc("train", "ppo", "CartPole-v1", "--config", "mine.yaml")
    assert outcome.status == 2
    assert re.search("mine.yaml: line 2 .* tabs and no-break spaces", outcome.err)


def test_a_mistake_in_a_file_names_the_file(tmp_path):
    (tmp_path / "mine.yaml").write_text("gamma: 2\n")
    outcome = ugtc("train", "ppo", "CartPole-v1", "--config", "mine.yaml")
    assert outcome.status == 2
    assert "mine.yaml: gamma=2" in outcome.err


@pytest.mark.parametrize("inside", ["", "config.yaml", "config.yaml/below"])
def test_an_earlier_run_is_never_overwritten(run, inside):
    before = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    outcome = ugtc("train", "ppo", "CartPole-v1", "--steps", 1, "--out", run / inside)
    assert outcome.status == 2
    assert str(run) in outcome.err
    assert {file: file.read_bytes() for file in run.rglob("*") if file.is_file()} == before


def test_an_envs_fault_exits_1_and_leaves_no_summary(tmp_path):
    outcome = ugtc("train", "ppo", "toy_envs:ToyBroken-v0", "--out", "run", *sets())
    assert outcome.status == 1
    assert "reward of env 0 is nan" in outcome.err
    assert not (tmp_path / "run" / "summary.json").exists()


def test_list_shows_every_method_and_setting():
    outcome = ugtc("list")
    assert outcome.status == 0
    assert set(outcome.out.split()) >= {*METHODS, *Settings.model_fields, "HopperBulletEnv-v0"}


def test_the_reference_page_is_what_the_command_writes():
    page = TESTS.parent / "docs" / "reference.md"
    assert page.read_text(encoding="utf-8") == ugtc("list", "--markdown").out
