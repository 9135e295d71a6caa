"""Settings as people type and save them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray import cloudpickle

from rllib_ugtc import InputError
from rllib_ugtc.settings.method import METHODS
from rllib_ugtc.settings.reading import parse_yaml, read_mapping, to_yaml
from rllib_ugtc.settings.resolve import merged, presets, resolve
from rllib_ugtc.settings.schema import Settings

FILE = "# λ, in a comment\nlr: 3e-4\nsteps: 1e6\nfcnet_hiddens:\n  - 32\n  - 16\n"
MEANING = {"lr": 0.0003, "steps": 1_000_000, "fcnet_hiddens": [32, 16]}


def typed(line):
    return resolve({"method": "ugtc-ppo"} | parse_yaml(line, "typed"))


def saved(folder, data):
    file = folder / "mine.yaml"
    file.write_bytes(data)
    return read_mapping(file)


@pytest.mark.parametrize(
    ("name", "spellings", "meaning"),
    [
        ("lr", ["3e-4", "3E-4", "3.0e-4", ".0003", "+0.0003", "'3e-4'"], 3e-4),
        ("steps", ["1e6", "1M", "1m", "1000k", "1_000_000", "1,000,000", "1.0e+6", "1 M"], 10**6),
        ("steps", ["1.1k", "1100.0"], 1100),
        ("seed", ["010"], 10),
        ("fcnet_hiddens", ["[64,32]", "[64, 32,]", "['64', 32.0]"], (64, 32)),
        ("fcnet_hiddens", ["64", "[64]"], (64,)),
        ("use_sde", ["true", "True", "yes", "on", "1"], True),
        ("normalize_returns", ["false", "FALSE", "no", "0"], False),
        ("grad_clip", ["null", "~"], None),
        ("minibatch_size", ["None", "none"], None),
        ("env_config", ["{a: None}", "{a: null}"], {"a": None}),
        ("env_config", ["{a: 'None'}"], {"a": "None"}),
        ("method", ["UGTC_PPO", "Ugtc-Ppo"], "ugtc-ppo"),
        ("lr", ["[[0, 1e-3], [1M, 0]]"], ((0, 1e-3), (10**6, 0))),
    ],
)
def test_each_spelling_means_the_same(name, spellings, meaning):
    found = [getattr(typed(f"{name}: {text}"), name) for text in spellings]
    assert found == [meaning] * len(spellings)


@pytest.mark.parametrize(
    "line",
    [
        "gamma: 0,99",
        "gamma: 1.01",
        "gamma: .nan",
        "gamma: yes",
        "gamma: 1e999",
        "lr: -1e-3",
        "lr: .inf",
        "lr: 1e999",
        "lr: fast",
        "lr: []",
        "lr: [1e-3, 1e-4]",
        "lr: [[100, 1], [50, 0]]",
        "lr: [[10%, 1], [5000, 0]]",
        "lr: {start: 1}",
        "steps: 1,000",
        "steps: 0",
        "steps: 2.5",
        "steps: 1:30",
        "steps: 1e999",
        "seed: -1",
        "num_epochs:",
        "fcnet_hiddens: 64,64",
        "fcnet_hiddens: 256,256,256",
        "fcnet_hiddens: []",
        "fcnet_hiddens: [0]",
        "fcnet_activation: swish",
        "ensemble_size: 1",
        "evaluation_interval: -1",
        "env_config: [1]",
        "env_config: {size:5}",
        "env_config: {road: {lanes=2}}",
        "minibatch_size: 1M",
        "encoder: cnn",
        "encoder: Net",
        "encoder_config: {width: 3}",
        "wrappers: [TimeLimit]",
        "wrappers: [{a:B: {}, a:C: {}}]",
        "wrappers: [{a:B: 5}]",
    ],
)
def test_a_wrong_or_ambiguous_value_is_refused_by_name(line):
    with pytest.raises(InputError, match=f"^{line.partition(':')[0]}="):
        typed(line)


@pytest.mark.parametrize(
    ("line", "mend"),
    [
        ("gama: 0.9", "did you mean 'gamma'"),
        ("LR: 0.1", "did you mean 'lr'"),
        ("num-epochs: 3", "did you mean 'num_epochs'"),
        ("lambda: 0.9", "did you mean 'lambda_'"),
        ("gae_lambda: 0.9", "lambda_"),
        ("ent_coef: 0.01", "entropy_coeff"),
        ("vf_coef: 0.5", "vf_loss_coeff"),
        ("clip_range: 0.2", "clip_param"),
        ("n_epochs: 3", "num_epochs"),
        ("num_sgd_iter: 3", "num_epochs"),
        ("num_workers: 2", "num_env_runners"),
        ("total_timesteps: 1M", "steps"),
        ("learning_rate: 0.1", "set lr"),
        ("train_batch_size: 4000", "rollout_fragment_length"),
        ("vf_clip_param: 10", "never clipped"),
        ("use_lstm: true", "recurrent"),
        ("lambda_: 0.9", "lambda_fast or lambda_slow"),
        ("{method: ppo, gate: constant}", "gate belongs to .*ugtc-ppo"),
        ("method: utgc-ppo", "did you mean 'ugtc-ppo'"),
        ("7: 1", "unknown setting 7"),
    ],
)
def test_a_wrong_name_is_refused_with_the_mend(line, mend):
    with pytest.raises(InputError, match=mend):
        typed(line)


@pytest.mark.parametrize(
    "data",
    [
        FILE.encode(),
        FILE.encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.replace("\n", "\r\n").encode(),
        FILE.replace("\n", "  \n\n").encode(),
        FILE.rstrip().encode(),
        f"---\n{FILE}...\n".encode(),
        b'{"lr": 3e-4, "steps": 1e6, "fcnet_hiddens": [32, 16]}',
    ],
    ids=["plain", "bom", "utf-16", "crlf", "blanks", "no last newline", "markers", "json"],
)
def test_a_file_means_the_same_however_it_was_saved(tmp_path, data):
    assert saved(tmp_path, data) == MEANING


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"lr: 1\nlr: 2\n", "line 2 repeats 'lr'"),
        (b"lr: 1\nfcnet_hiddens:\n\t- 8\n", "line 3 is not valid YAML"),
        (b"lr = 1\n", "key: value"),
        (b"- lr\n", "key: value"),
        ("# é\nlr: 1\n".encode("cp1252"), "UTF-8"),
        (b"lr: !!python/name:math.pi\n", "line 1"),
        (b"lr: " + b"[" * 50 + b"]" * 50, "nested"),
        (b"lr: &loop [*loop]\n", "values"),
        (b"#" * (2 << 20), "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, data, cause):
    with pytest.raises(InputError, match=rf"mine\.yaml: .*{cause}"):
        saved(tmp_path, data)


def test_an_empty_file_sets_nothing(tmp_path):
    assert saved(tmp_path, b"# nothing yet\n") == {}


@given(
    st.dictionaries(
        st.text("aλ1 :", max_size=3),
        st.floats(allow_nan=False)
        | st.integers()
        | st.text("0123456789.eE+-_:kxo", max_size=6)
        | st.sampled_from(["no", "null", "None", "2020-01-01", None, True]),
    )
)
def test_what_is_written_is_read_back(content):
    assert parse_yaml(to_yaml(content), "written") == content


@pytest.mark.parametrize("task", presets())
def test_every_method_resolves_on_every_preset_and_survives_its_own_file(task):
    for method in METHODS:
        settings = resolve({"method": method, "env": task})
        written = parse_yaml(to_yaml(settings.as_dict()), "config.yaml")
        assert resolve(written, preset=False) == settings


def test_an_envs_own_settings_survive_the_file():
    settings = typed("env_config: {range: [-.inf, .inf], size: 1e3, name: '1e3', pay: {1: 0.5}}")
    assert resolve(parse_yaml(to_yaml(settings.as_dict()), "config.yaml")) == settings


def test_presets_name_only_real_settings():
    names = {name for task in presets().values() for own in task.values() for name in own}
    assert names <= Settings.model_fields.keys()


def test_the_user_wins_over_the_preset_and_the_preset_over_the_default():
    task = {"method": "ppo", "env": "some.module:CartPole-v1"}
    default, preset = resolve(task, preset=False).gamma, presets()["CartPole-v1"]["ppo"]["gamma"]
    assert default == Settings().gamma != preset
    assert resolve(task).gamma == preset
    assert resolve(task | {"gamma": 0.5}).gamma == 0.5


def test_an_inherited_minibatch_shrinks_to_the_rollout_and_a_given_one_does_not():
    small = {"num_envs_per_env_runner": 2, "rollout_fragment_length": 10}
    assert resolve(small).minibatch_size == 20
    with pytest.raises(InputError, match="minibatch_size=64 exceeds the rollout of 20"):
        resolve(small | {"minibatch_size": 64})


@pytest.mark.parametrize("schedule", ["[[200, 4], [600, 2]]", "[[20%, 4], [60%, 2]]"])
def test_a_schedule_is_straight_between_its_points_and_flat_beyond(schedule):
    settings = typed(f"steps: 1000\nentropy_coeff: {schedule}")
    found = [settings.rates(steps).entropy_coeff for steps in (0, 200, 300, 600, 5000)]
    assert found == [4, 4, 3.5, 2, 2]


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ("[{env_config: {b: 2}}, {env_config: {a: 1}}]", {"a": 1, "b": 2}),
        ("[{env_config.a: 4}, {env_config: {a: 3}}]", {"a": 3}),
        ("[{env_config: {a: 4}}, {env_config.a: 3}]", {"a": 3}),
        ("[{env_config.a: 3, env_config: {a: 4, b: 2}}]", {"a": 3, "b": 2}),
        ("[{env_config: {a: {b: 1, c: 1}}}, {env_config.a.b: 2}]", {"a": {"b": 2, "c": 1}}),
        ("[{env_config.a.c: 1}, {env_config: {a: {b: 2}}}]", {"a": {"b": 2, "c": 1}}),
        ("[{env_config.a.c: 1}, {env_config.a: null}]", {"a": None}),
        ("[{env_config: {a: [1, 2]}}, {env_config.a: [3]}, {env_config: null}]", {"a": [3]}),
        ("[{env_config: {pay: {1: 0}}}, {env_config.pay.1: 5}]", {"pay": {1: 5}}),
        ("[{env_config: {a.b: 0}}, {env_config.a.b: 5}]", {"a.b": 5}),
    ],
)
@pytest.mark.parametrize("name", ["env_config", "encoder_config"])
def test_later_layers_win_key_by_key(name, layers, expected):
    text = layers.replace("env_config", name)
    assert merged(*(parsed := parse_yaml(text, "layers"))) == {name: expected}
    assert parsed == parse_yaml(text, "layers")


def test_an_entry_of_what_is_no_mapping_is_refused():
    with pytest.raises(InputError, match=r"env_config.a.0 names an entry of env_config.a=\[1\]"):
        merged({"env_config": {"a": [1]}}, {"env_config.a.0": 2})


def test_classes_stay_live_in_the_settings_and_are_saved_by_name():
    class Local:
        pass

    wrappers = [Local, {Settings: {"size": (1, 2)}}, "a.b:C", {"a.b.D": None}]
    settings = cloudpickle.loads(
        cloudpickle.dumps(resolve({"encoder": Local, "wrappers": wrappers}))
    )
    assert settings.encoder is settings.wrappers[0] is Local
    written = parse_yaml(to_yaml(settings.as_dict()), "config.yaml")
    name = f"{__name__}:{Local.__qualname__}"
    sized = {"rllib_ugtc.settings.schema:Settings": {"size": [1, 2]}}
    assert (written["encoder"], written["wrappers"]) == (name, [name, sized, "a.b:C", "a.b:D"])
    assert resolve(written).as_dict() == written


def test_none_is_the_option_of_that_name_where_there_is_one():
    assert typed("{method: lt-ppo, importance_weight: None}").importance_weight == "none"


def test_chosen_names_stay_text():
    text = "variants: {1.1: {a: 1.10}, 1.10: , on: , null: }\nother: {1.10: on}"
    found = parse_yaml(text, "sweep", names_under="variants")
    assert list(found["variants"]) == ["1.1", "1.10", "on", "null"]
    assert (found["variants"]["1.1"], found["other"]) == ({"a": 1.1}, {1.1: True})


@pytest.mark.parametrize(
    ("method", "idle", "switch"),
    [
        ("ppo", {"sde_sample_freq": 2}, {"use_sde": True}),
        ("ppo", {"pool_size": 16}, {"value_intervals": True}),
        ("ppo", {"pool_size": 16}, {"method": "lt-ppo"}),
        ("lt-ppo", {"friction": 0.5, "sampler": "sgld"}, {"sampler": "sghmc"}),
        ("lt-sac", {"optimism_kl": 0.1}, {"optimism": 1}),
        ("ddpg", {"target_noise_clip": 0.1}, {"target_noise": 0.2}),
        ("ugtc-ppo", {"gate_sharpness": 1.5, "gate": "constant"}, {"gate": "shuffled"}),
    ],
)
def test_a_setting_that_the_others_leave_without_effect_is_refused(method, idle, switch):
    name, given = next(iter(idle)), {"method": method} | idle
    with pytest.raises(InputError, match=f"^{name}={idle[name]} needs"):
        resolve(given)
    assert getattr(resolve(given | switch), name) == idle[name]
    saved = resolve(given, shared=[name])
    assert resolve(saved.as_dict(), preset=False) == saved
