"""Sweep files: what they expand to, and what is refused before anything starts."""

from pathlib import Path

import numpy as np
import pytest

from rllib_ugtc.cli.sweeping import sweep
from rllib_ugtc.errors import InputError
from rllib_ugtc.settings.reading import parse_yaml
from rllib_ugtc.settings.schema import Settings
from rllib_ugtc.tune.plan import plan
from rllib_ugtc.tune.space import Dimension
from rllib_ugtc.tune.sweep_file import MUTABLE, SweepFile

ROOT = Path(__file__).parent.parent
BASE = "methods: [ppo, ugtc-ppo]\nenvs: CartPole-v1\n"
DRAWN = "search: {lr: {loguniform: [1e-4, 1e-2]}}\n"


def trials_of(text):
    arms = plan(SweepFile.parse(parse_yaml(text, "test")))
    return [trial for arm in arms for trial in arm.trials]


def rows(text):
    return [(t.candidate.arm.method, t.candidate.label) for t in trials_of(text)]


@pytest.mark.parametrize("path", sorted(ROOT.glob("tune_configs/*.yaml")), ids=lambda p: p.name)
def test_shipped_files_load(path):
    arms = plan(SweepFile.read(path))
    assert all(arm.candidates or arm.to_propose for arm in arms)


def test_a_file_as_people_save_it(tmp_path):
    text = "methods: UGTC_PPO\r\nenvs: CartPole-v1\r\nseeds: '2'\r\nsteps: 2M\r\nsettings:\r\n"
    (file := tmp_path / "é 1.yaml").write_bytes(b"\xef\xbb\xbf" + text.encode())
    (arm,) = plan(SweepFile.read(file))
    found = [(t.settings.method, t.settings.seed, t.settings.steps) for t in arm.trials]
    assert found == [("ugtc-ppo", 0, 2_000_000), ("ugtc-ppo", 1, 2_000_000)]


def test_lists_are_crossed_and_each_task_gets_its_preset():
    trials = trials_of("methods: [ppo, a2c]\nenvs: [CartPole-v1, Pendulum-v1]\nseeds: [3, 7]")
    assert len({trial.folder for trial in trials}) == 8
    assert {t.settings.gamma for t in trials if t.settings.env == "Pendulum-v1"} == {0.9}
    assert {t.settings.seed for t in trials} == {3, 7}


def test_a_setting_goes_to_the_methods_that_have_it():
    text = BASE + "settings: {lambda_: 0.5}\nsearch: {gate: [constant, shuffled]}"
    assert rows(text) == [("ppo", ""), ("ugtc-ppo", "gate=constant"), ("ugtc-ppo", "gate=shuffled")]
    assert trials_of(text)[0].settings.lambda_ == 0.5


def test_variants():
    text = BASE + (
        "variants:\n  plain:\n  half: {gate: constant}\n  short: {method: a2c, lambda_: 0.5}"
    )
    assert rows(text) == [("ppo", ""), ("ugtc-ppo", ""), ("ugtc-ppo", "half"), ("a2c", "short")]


def test_one_entry_of_env_config_can_be_searched():
    trials = trials_of(
        "methods: ppo\nenvs: Pendulum-v1\nsettings: {env_config: {max_episode_steps: 9}}\n"
        "search: {env_config.g: [1, 2]}"
    )
    expected = [{"max_episode_steps": 9, "g": g} for g in (1, 2)]
    assert [trial.settings.env_config for trial in trials] == expected


def test_searched_text_reaches_the_env_as_text():
    typed = "search: {env_config.ending: ['01', 2M, 3e-4], pool_size: [1k]}"
    trials = trials_of(f"methods: lt-ppo\nenvs: toy_envs:Constant\n{typed}")
    assert [trial.settings.env_config["ending"] for trial in trials] == ["01", "2M", 3e-4]
    assert trials[0].settings.pool_size == 1000


def test_any_label_gives_its_own_folder_inside_the_sweep():
    labels = ["../../up", "a/b", "a b", "a-b", "x" * 300, "x" * 301, "é", "è"]
    variants = "".join(f"  '{name}': {{num_epochs: {n + 1}}}\n" for n, name in enumerate(labels))
    folders = {
        t.folder for t in trials_of(f"methods: ppo\nenvs: CartPole-v1\nvariants:\n{variants}")
    }
    assert len(folders) == len(labels)
    for parts in (folder.split("/") for folder in folders):
        assert len(parts) == 3 and all(0 < len(p) < 200 and p[0] != "." for p in parts)


def test_draws_are_shared_by_methods_and_survive_additions():
    def draws(text, method):
        return [t.settings.lr for t in trials_of(text) if t.settings.method == method]

    three = draws(BASE + DRAWN + "num_samples: 3", "ppo")
    assert len(set(three)) == 3
    assert draws(BASE + DRAWN + "num_samples: 5", "ugtc-ppo")[:3] == three
    assert draws(BASE + DRAWN + "num_samples: 3\nsearch_seed: 1", "ppo") != three


def test_long_trials_are_evaluated_on_the_way_and_short_ones_are_not():
    def evaluations(more):
        settings = trials_of(BASE + more)[0].settings
        return settings.evaluation_interval and -(
            -settings.iterations // settings.evaluation_interval
        )

    assert [evaluations(f"steps: {n}") for n in ("100k", "1M", "50M")] == [None, 5, 10]
    assert evaluations("steps: 10240\nsettings: {evaluation_interval: 1}") == 10


@pytest.mark.parametrize(
    ("typed", "allowed"),
    [
        ({"uniform": [0.9, 0.999]}, lambda x: 0.9 <= x <= 0.999),
        ({"loguniform": ["1e-4", 0.01]}, lambda x: 1e-4 <= x <= 1e-2),
        ({"quniform": [0.1, 0.4, 0.1]}, lambda x: x in (0.1, 0.2, 0.3, 0.4)),
        ({"qloguniform": [0.1, 0.4, 0.1]}, lambda x: x in (0.1, 0.2, 0.3, 0.4)),
        ({"randint": [1, 4]}, lambda x: type(x) is int and x in (1, 2, 3)),
        ({"lograndint": [1, 4]}, lambda x: type(x) is int and x in (1, 2, 3)),
        ({"qrandint": [32, 96, 32]}, lambda x: x in (32, 64, 96)),
        ({"qlograndint": [32, 96, 32]}, lambda x: x in (32, 64, 96)),
        ({"choice": [[8], [8, 8], None]}, lambda x: x in ([8], [8, 8], None)),
    ],
)
def test_draws_and_perturbations_stay_in_range(typed, allowed):
    dimension, random = Dimension.parse(typed), np.random.default_rng(0)
    draws = [dimension.draw(random) for _ in range(100)]
    moved = [dimension.perturb(value, random) for value in draws]
    assert all(map(allowed, draws + moved + dimension.probes))
    assert len(set(map(repr, draws))) >= 3
    assert sum(a != b for a, b in zip(draws, moved, strict=True)) > 40


def test_what_pbt_may_change_are_settings():
    assert set(MUTABLE) <= set(Settings.model_fields)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "envs is missing"),
        ("envs: CartPole-v1", "methods is missing"),
        ("method: ppo", "did you mean 'methods'"),
        ("methods: pop\nenvs: CartPole-v1", "methods: unknown method 'pop'; did you mean 'ppo'"),
        ("methods: [ppo, PPO]\nenvs: CartPole-v1", "methods: ppo is listed twice"),
        ("methods: ppo\nenvs: Cartpole-v1", "envs: .*did you mean 'CartPole-v1'"),
        ("methods: ppo\nenvs: []", "envs: .* must list one or more"),
        ("methods: ppo\nenvs: CartPole-v1\nsettings: {gate: constant}", "gate belongs to ugtc-"),
        (BASE + "envs: x", "repeats 'envs'"),
        (BASE + "gamma: 0.9", "gamma is a setting; put it under `settings:`"),
        (BASE + "seeds: 0", "seeds: 0 is neither a count"),
        (BASE + "seeds: 1B", "seeds: .* 10,000"),
        (BASE + "seeds: [1, -1]", "seeds: -1 must be greater"),
        (BASE + "seeds: 6000", "limit of 10,000 trials"),
        (BASE + DRAWN + "num_samples: 1B", "limit of 10,000 trials"),
        (BASE + "steps: many", "steps: 'many' must be"),
        (BASE + "steps: 1k\nsettings: {steps: 2k}", "steps is under settings too"),
        (BASE + "settings: [lr]", "settings: .* `name: value`"),
        (BASE + "settings: {gama: 1}", "settings: .*did you mean 'gamma'"),
        (BASE + "settings: {gamma: 2}", "settings: gamma=2 must be"),
        (BASE + "settings: {seed: 2}", "settings: seed .* `seeds:`"),
        (BASE + "variants: {a: {gamma: 2}}", "variants: a: gamma=2 must be"),
        (BASE + "variants: {a: {method: ppo, gate: constant}}", "variants: a: gate belongs"),
        (BASE + "variants: {a: {lr: 1}}\n" + DRAWN, "lr is under search too"),
        (BASE + "settings: {lr: 1}\n" + DRAWN, "lr is also given a fixed value"),
        (BASE + "search: {lr: {logunifrom: [1, 2]}}", "search: lr: .*did you mean 'loguniform'"),
        (BASE + "search: {lr: {loguniform: [0, 1]}}", "search: lr: .*above 0"),
        (BASE + "search: {lr: {uniform: [2, 1]}}", "search: lr: .*below its high"),
        (BASE + "search: {lr: {uniform: 1}}", r"search: lr: uniform takes \[low, high\]"),
        (BASE + "search: {lr: {quniform: [1, 2, 0.3]}}", "search: lr: .*divide both bounds"),
        (BASE + "search: {lr: []}", "search: lr: the list is empty"),
        (BASE + "search: {lr: [1e-3, 0.001]}", "search: lr: a value is repeated"),
        (BASE + "search: {gamma: {uniform: [0.5, 1.001]}}", "search: gamma=1.001 must be"),
        (BASE + "search: {num_epochs: {uniform: [1, 9]}}", "search: num_epochs=.* integer"),
        (BASE + "search: {minibatch_size: [64, 9999]}", "search: minibatch_size=9999 exceeds"),
        (BASE + "num_samples: 3", "num_samples needs a distribution"),
        (BASE + "scheduler: asha", "scheduler needs settings to compare"),
        (BASE + DRAWN + "scheduler: hyperband", "scheduler: .*'asha' or 'pbt'"),
        (BASE + DRAWN + "rungs: 4", "rungs needs `scheduler: asha`"),
        (BASE + DRAWN + "scheduler: pbt\nsearch_alg: optuna", "search_alg: pbt chooses"),
        (BASE + "scheduler: pbt\nsearch: {lr: [1, 2]}", "lr: pbt takes no grid"),
        (BASE + "scheduler: pbt\nsearch: {use_sde: {choice: [no]}}", "cannot change use_sde"),
        (BASE + "calibrate: true", "calibrate: only lt- methods"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(tmp_path, text, message):
    (file := tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=f"^{file}: .*{message}"):
        sweep(file, str(tmp_path / "out"))
    assert not (tmp_path / "out").exists()


def test_a_jobs_temporary_working_dir_is_refused(tmp_path, monkeypatch):
    copy = tmp_path / "session_1/runtime_resources/working_dir_files/_ray_pkg_1"
    copy.mkdir(parents=True)
    monkeypatch.chdir(copy)
    Path("mine.yaml").write_text(BASE)
    for out in (None, "results"):
        with pytest.raises(InputError, match=r"temporary copy.*absolute path"):
            sweep(Path("mine.yaml"), out)
