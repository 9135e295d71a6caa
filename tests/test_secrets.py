"""No checkpoint or report holds a secret, and a run goes on all the same."""

import shutil

import gymnasium as gym
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from helpers import running, sets, trained, ugtc

from rllib_ugtc import UGTC, InputError, load_agent
from rllib_ugtc.runs import folder
from rllib_ugtc.runs.redaction import REDACTED, redacted
from rllib_ugtc.tune.plan import plan
from rllib_ugtc.tune.report import write_report
from rllib_ugtc.tune.sweep_file import SweepFile

SECRET = "hunter2-hunter2"
GIVEN = {"max_tokens": 7, "server": {"apiKey": SECRET}}


def gated(max_tokens, server):
    assert (max_tokens, server["apiKey"][:7]) == (7, SECRET[:7])
    return CartPoleEnv()


gym.register("Gated-v0", gated, max_episode_steps=20)


@pytest.fixture(autouse=True)
def without_pictures(monkeypatch):
    monkeypatch.setattr(folder, "draw_curve", lambda *_: None)


def leaks(files):
    return [f.name for f in files if f.is_file() and SECRET.encode() in f.read_bytes()]


@pytest.mark.parametrize(
    "key",
    [
        "token",
        "HF_TOKEN",
        "api_key",
        "apikey",
        "x-api-key",
        "authToken",
        "db_password",
        "PGPASSWORD",
        "client_secret",
        "aws_secret_access_key",
        "credentials",
        "Authorization",
        "api_tokens",
        "env_config.token",
    ],
)
def test_a_secret_is_found_at_any_depth(key):
    wrappers = [{"mine:ApiToken": {"inner": [{key: SECRET, "size": 3}]}}]
    assert redacted(wrappers) == [{"mine:ApiToken": {"inner": [{key: REDACTED, "size": 3}]}}]


def test_ordinary_entries_stay():
    ordinary = {"max_tokens": 9, "num_keys": 2, "obs_key": "image", "key": "red", "use_token": True}
    ordinary |= {"tokenizer": "bpe", "token_file": "a.txt", "secret_bonus": 5, "compass": "north"}
    ordinary |= {"eos_token": "</s>", "author": "me", "tokens": ["a"], "password": None}
    ordinary |= {"cost_per_token": "low", "reward_pass": 1.0, "reward_cookie": 1, "secret": 0.5}
    assert redacted(ordinary) is ordinary
    assert redacted({"db_password": 1234}) == {"db_password": REDACTED}


def test_only_the_runs_own_config_holds_it_and_the_run_goes_on(tmp_path):
    run, flags = tmp_path / "run", sets(env_config=GIVEN, evaluation_duration=1)
    assert ugtc("train", "a2c", "Gated-v0", "--steps", 32, "--out", run, *flags).status == 0
    config = run / "config.yaml"
    config.write_text(config.read_text().replace(SECRET, SECRET + "-rotated"))
    status, _, err = ugtc("resume", run, "--steps", 64)
    assert (status, "in mid-episode" in err, SECRET in err) == (0, True, False), err
    assert ugtc("evaluate", run, "--best").status == 0

    other = shutil.copytree(run, tmp_path / "other")
    (other / "config.yaml").write_text(config.read_text().replace("max_tokens: 7", "max_tokens: 8"))
    (other / "error.txt").write_text(f"KeyError: {SECRET}-rotated")
    write_report(str(tmp_path))
    assert "max_tokens: 8" in (tmp_path / "report.md").read_text()
    assert leaks([*run.rglob("*"), *tmp_path.iterdir()]) == ["config.yaml"]


def test_it_is_asked_for_and_can_be_given_again(tmp_path):
    with trained(1, env="Gated-v0", env_config=GIVEN) as algorithm:
        algorithm.save_to_path(tmp_path)
        algorithm.restore_from_path(tmp_path)
        assert algorithm.episodes_restored and not algorithm.changes
    assert leaks(tmp_path.rglob("*")) == []
    assert load_agent(tmp_path).act([0, 0, 0, 0]) in (0, 1)
    with pytest.raises(InputError, match=r"lacks env_config\.server\.apiKey; give it again"):
        UGTC.from_checkpoint(tmp_path)
    with running(UGTC.from_checkpoint(tmp_path, env_config={"server": GIVEN["server"]})) as again:
        assert again.episodes_restored and again.settings.env_config == GIVEN


def test_a_sweep_names_no_folder_after_it():
    search = {"env_config.server.apiKey": [SECRET, SECRET * 2]}
    keys = {"methods": "a2c", "envs": "Gated-v0", "settings": {"env_config.max_tokens": 7}}
    (arm,) = plan(SweepFile.parse(keys | {"search": search}))
    assert [c.label for c in arm.candidates] == [f"env_config.server.apiKey=#{n}" for n in (0, 1)]
    assert "hunter" not in "".join(c.folder for c in arm.candidates)
