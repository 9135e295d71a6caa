r"""Run folders that earlier releases wrote, which must go on working.

They are zipped, as a ledger is mostly zeros. Never make them again: a new format version gets a
folder of its own. Each version's were made in tests/fixtures/format_N by

    small="--steps 256 --no-preset --set num_envs_per_env_runner=2 --set rollout_fragment_length=16
      --set fcnet_hiddens=8 --set ugtc_hiddens=8 --set pool_size=8 --set minibatch_size=16
      --set evaluation_duration=2 --set env_config={'max_episode_steps':20}"
    ugtc train ugtc-lt-ppo Pendulum-v1 $small --out on_policy
    ugtc train ugtc-lt-sac Pendulum-v1 $small --out off_policy --set replay_capacity=200 \
      --set num_steps_sampled_before_learning_starts=32 --set updates_per_step=0.25
    for run in on_policy off_policy; do python -m zipfile -c $run.zip $run && rm -r $run; done
"""

import json
import shutil

import pytest
from helpers import TESTS, same, ugtc

from rllib_ugtc import load_agent
from rllib_ugtc.runs import checkpoint, logs

FIXTURES = TESTS / "fixtures"
ARCHIVES = sorted(FIXTURES.glob("format_*/*.zip"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: f"{path.parent.name} {path.stem}")
def run(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path)
    return tmp_path / request.param.stem


def test_every_format_version_has_its_runs():
    versions = range(1, checkpoint.FORMAT_VERSION + 1)
    expected = {(f"format_{v}", name) for v in versions for name in ("on_policy", "off_policy")}
    assert {(path.parent.name, path.stem) for path in ARCHIVES} == expected


def test_it_scores_as_it_did_and_gives_intervals(run):
    summary = json.loads((run / "summary.json").read_text())
    score = json.loads(ugtc("evaluate", run, "--json").out)["return_mean"]
    assert score == pytest.approx(summary["eval_return_mean"], rel=1e-5)
    assert ugtc("evaluate", run, "--best").status == 0
    agent, state = load_agent(run), [1, 0, 0]
    value, low, high = (
        agent.q_interval(state, [0]) if agent.settings.q else agent.value_interval(state)
    )
    assert low < value < high


def test_it_resumes_with_all_that_it_saved(run):
    before = checkpoint.load(run)
    status, _, err = ugtc("resume", run, "--steps", 320)
    assert (status, "Resuming at 256 steps, in mid-episode" in err) == (0, True), err
    assert "cannot restore" not in err
    assert logs.read_table(run)["env_steps"].tolist() == list(range(32, 321, 32))
    after = checkpoint.load(run).arrays
    assert not same(after["model"], before.arrays["model"])
    assert after["model"]["observations.count"] == 320
    for name, count in before.arrays["training"].items():
        if name.endswith(".steps"):
            assert after["training"][name] > count > 0


def test_it_resumes_without_its_envs_too(run):
    file = checkpoint.series(run)[0]
    saved = checkpoint.load(file)
    del saved.arrays["envs"]
    checkpoint.save(saved, file)
    status, _, err = ugtc("resume", run, "--steps", 288)
    assert (status, "Resuming at 256 steps, with new episodes" in err) == (0, True), err
