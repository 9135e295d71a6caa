"""Settings and scripts that were written for RLlib or Stable-Baselines3."""

import inspect
import re

import pytest
import ray
import stable_baselines3 as sb3
from helpers import TESTS, running, same, small_config, ugtc, weights
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.examples import utils as examples
from toy_envs import Constant

from rllib_ugtc import UGTC, InputError, UGTCConfig
from rllib_ugtc.rllib.config import _OPTIONS
from rllib_ugtc.settings.foreign import FOREIGN, foreign
from rllib_ugtc.settings.method import METHODS
from rllib_ugtc.settings.resolve import name_fault, resolve
from rllib_ugtc.settings.schema import Settings


def refused(error):
    """The names with which the lines of a refusal begin."""
    return {
        re.match(r"(RLlib's |unknown setting ')?(\w+)", line.strip())[2]
        for line in str(error).splitlines()[1:]
    }


@pytest.mark.parametrize(
    ("method", "name", "value", "advice"),
    [
        ("lt-sac", "n_timesteps", 1e5, "set steps"),
        ("lt-sac", "gradient_steps", 1, "set updates_per_step"),
        ("td3", "policy", "MlpPolicy", "fcnet_hiddens.*encoder"),
        ("td3", "policy_kwargs", "dict(net_arch=[8])", "fcnet_hiddens.*encoder"),
        ("td3", "noise_std", 0.1, "set exploration_noise"),
        ("sac", "actor_lr", 1e-4, "set lr"),
        ("sac", "critic_lr", 1e-4, "set lr"),
        ("ppo", "use_gae", False, "remove it"),
        ("sac", "n_step", 3, "remove it"),
        ("sac", "n_steps", 3, "one step ahead"),
        ("ppo", "n_steps", 1, "set rollout_fragment_length"),
        ("ugtc-ppo", "gae_lambda", 0.9, "set lambda_fast"),
        ("ppo", "observation_filter", "MeanStdFilter", "set normalize_observations"),
        ("ppo", "compress_observations", True, r"observations'\. `ugtc list`"),
    ],
)
def test_a_name_is_mapped_by_its_meaning(method, name, value, advice):
    with pytest.raises(InputError, match=advice):
        resolve({"method": method, name: value})


@pytest.mark.parametrize(
    ("method", "values"),
    [
        ("ppo", {"num_gpus": 0, "use_gae": True, "use_lstm": False, "use_kl_loss": False}),
        ("ppo", {"observation_filter": "NoFilter", "rollout_fragment_length": "auto"}),
        ("ppo", {"clip_range_vf": None, "sde_sample_freq": -1, "device": "auto", "seed": None}),
        ("ppo", {"model": {"vf_share_layers": False}, "evaluation_config": {"explore": False}}),
        ("sac", {"n_step": 1, "target_entropy": "auto", "lr": None, "ent_coef": "auto"}),
        ("td3", {"use_sde": False, "n_steps": 1, "action_noise": None}),
    ],
)
def test_a_value_that_asks_for_nothing_is_accepted(method, values):
    plain = {"method": method, "env": "Pendulum-v1"}
    config = UGTCConfig(method).environment("Pendulum-v1").training(**values)
    config.validate()
    assert config.settings == resolve(plain | values) == resolve(plain)


def test_their_spellings_of_a_value_mean_the_same_here():
    given = {"lr": "lin_1e-3", "use_sde": True, "sde_sample_freq": -1}
    settings = resolve(given | {"model_config": {"fcnet_hiddens": [8]}})
    assert settings.lr == ((0, 1e-3), ("100%", 0))
    assert (settings.sde_sample_freq, settings.fcnet_hiddens) == (128, (8,))


def test_rllibs_batch_size_reads_as_what_is_trained_on():
    assert small_config(num_learners=2).total_train_batch_size == 4 * 8
    assert small_config("sac", minibatch_size=7).train_batch_size_per_learner == 7


def test_evaluation_config_says_whether_evaluation_explores():
    built = small_config().evaluation(evaluation_config=AlgorithmConfig.overrides(explore=True))
    assigned = small_config()
    assigned.evaluation_config = {"explore": True}
    for config in (built, assigned, UGTCConfig.from_dict(built.to_dict())):
        config.validate()
        assert config.settings.evaluation_explore
    assert not built.evaluation(evaluation_config={"explore": False}).settings.evaluation_explore


def test_the_command_names_all_refused_settings_at_once_with_their_file(tmp_path):
    (file := tmp_path / "zoo.yml").write_text(
        "n_timesteps: 1e5\ngamma: 2\ntau: 0.1\nuse_gae: yes\n"
    )
    outcome = ugtc("train", "ppo", "CartPole-v1", "--config", file, "--set", "gama=0.9")
    assert outcome.status == 2
    assert outcome.err.count(f"{file}: ") == 3
    assert refused(outcome.err.replace(f"{file}: ", "")) == {"n_timesteps", "gamma", "tau", "gama"}


def test_python_names_all_refused_settings_at_once_across_builder_calls():
    config = (
        UGTCConfig("sac")
        .environment("Pendulum-v1", clip_rewards=True)
        .training(actor_lr=2e-4, lr=None, target_entropy="auto", n_step=(2, 5), tau=2)
        .rl_module(model_config=DefaultModelConfig(fcnet_kernel_initializer="xavier_uniform_"))
        .reporting(metrics_num_episodes_for_smoothing=5, log_gradients=True)
    )
    with pytest.raises(InputError, match=r"^7 settings are refused") as caught:
        config.build_algo()
    assert refused(caught.value) == {
        "clip_rewards", "actor_lr", "n_step", "tau", "fcnet_kernel_initializer",
        "metrics_num_episodes_for_smoothing", "log_gradients",
    }  # fmt: skip


@pytest.mark.parametrize(
    ("method", "function"),
    [
        *((name.lower(), getattr(sb3, name)) for name in ("PPO", "A2C", "SAC", "TD3", "DDPG")),
        ("ppo", PPOConfig.training),
        ("sac", SACConfig.training),
    ],
)
def test_every_argument_of_their_algorithms_is_known(method, function):
    names = inspect.signature(function).parameters.keys() - {"self", "kwargs"}
    known = {n for n in names if n in Settings.model_fields or foreign(n, METHODS[method])}
    assert {name for name in names - known if not name.startswith("_")} == set()


def test_a_default_of_rllibs_that_asks_for_something_is_accepted_only_where_it_is_done():
    defaults = vars(AlgorithmConfig())
    asking = {name for name, value in defaults.items() if value and not name.startswith("_")}
    asking -= {*Settings.model_fields, *_OPTIONS, "framework_str"}
    assert len(asking) > 50
    for name in asking:
        if not ((entry := foreign(name)) and entry.accepts(defaults[name])):
            with pytest.raises(InputError, match="custom_model|" * (name == "model") + name):
                small_config().update_from_dict({name: defaults[name]}).validate()


def test_advice_names_only_real_settings_and_hides_none():
    assert not {name for entry in FOREIGN for name in entry.names.split()} & {
        *Settings.model_fields
    }
    advised = {name for entry in FOREIGN for name in re.findall(r"\bset (\w+)", entry.advice)}
    assert advised <= Settings.model_fields.keys()


def test_the_table_in_the_docs_agrees_with_the_refusals():
    page = (TESTS.parent / "docs" / "migrating.md").read_text("utf-8")
    rows = re.findall(r"(?m)^\|(.*)\| `(\w+)` \| (\w+) \|$", page)
    assert len(rows) > 15
    for theirs, ours, method in rows:
        for name in re.findall(r"\w+", theirs):
            assert re.search(rf"\b{ours}\b", name_fault(name, [METHODS[method]])), name


def test_a_results_config_builds_the_same_run_again():
    config = small_config(env=lambda config: Constant(**config), env_config={"length": 3})
    with running(config.build_algo()) as first:
        result = first.train()
        with running(UGTC(config=result["config"])) as second:
            second.train()
            assert same(weights(first), weights(second))


def test_rllibs_example_runner_trains_a_config(monkeypatch):
    for name in ("init", "shutdown", "cluster_resources"):  # without Tune, nothing needs Ray
        monkeypatch.setattr(ray, name, lambda **_: {})
    flags = "--no-tune --env CartPole-v1 --stop-iters 2 --evaluation-interval 1"
    arguments = examples.add_rllib_example_script_args().parse_args(flags.split())
    config = UGTCConfig("ugtc-ppo").training(rollout_fragment_length=8)
    result = examples.run_rllib_example_script_experiment(config, arguments)
    assert result["training_iteration"] == 2
    assert result["evaluation"]["env_runners"]["episode_return_mean"] > 0
