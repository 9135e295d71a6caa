"""`UGTCConfig`, used as any RLlib config is."""

import inspect
import pickle
import re
from functools import partial

import gymnasium as gym
import pytest
from helpers import running, same, small_config, trained, weights, weights_after
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole
from ray.rllib.policy.policy import PolicySpec
from ray.tune.registry import register_env
from toy_envs import Clock, Constant

from rllib_ugtc import UGTC, InputError, UGTCConfig
from rllib_ugtc.rllib.config import _OPTIONS

OWN_POLICY = PolicySpec(config={"lr": 0.1})
BUILDERS = [
    "api_stack", "callbacks", "checkpointing", "debugging", "env_runners", "environment",
    "evaluation", "experimental", "fault_tolerance", "framework", "learners", "multi_agent",
    "offline_data", "python_environment", "reporting", "resources", "rl_module", "training",
]  # fmt: skip


def cartpole(method="ppo"):
    return UGTCConfig(method).environment("CartPole-v1")


def test_it_builds_an_rllib_algorithm_with_the_usual_results():
    config = small_config()
    assert isinstance(config, AlgorithmConfig)
    with running(config.build_algo()) as algorithm:
        assert isinstance(algorithm, Algorithm)
        algorithm.train()
        result = algorithm.train()
    assert result["training_iteration"] == 2
    assert result["num_env_steps_sampled_lifetime"] == result["timesteps_total"] == 64
    assert result["env_runners"]["episode_return_mean"] > 0


def test_builders_dictionaries_and_attributes_set_the_same_things():
    values = {"lr": 0.01, "num_envs_per_env_runner": 2, "fcnet_hiddens": [8], "seed": 3}
    built = UGTCConfig("ppo").training(lr="1e-2").env_runners(num_envs_per_env_runner=2)
    built.rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[8])).debugging(seed=3)
    assigned = cartpole()
    for name, value in values.items():
        setattr(assigned, name, value)
    expected = cartpole().update_from_dict(values).settings
    assert built.environment("CartPole-v1").settings == assigned.settings == expected
    assert all(getattr(expected, name) in (value, (8,)) for name, value in values.items())


def test_an_explicit_model_config_wins_over_the_preset_even_at_rllibs_default():
    model_config = DefaultModelConfig(fcnet_hiddens=[256, 256])
    assert cartpole().rl_module(model_config=model_config).settings.fcnet_hiddens == (256, 256)


def test_a_copy_takes_its_own_tasks_preset_and_leaves_the_original_alone():
    first = cartpole().training(num_epochs=7)
    second = first.copy().environment("Pendulum-v1")
    assert first.settings == cartpole().training(num_epochs=7).settings
    assert second.gamma == UGTCConfig("ppo").environment("Pendulum-v1").gamma != first.gamma
    assert second.num_epochs == 7


def test_a_config_survives_pickle_a_dictionary_and_its_state():
    config = small_config("a2c", gamma=0.5)
    assert pickle.loads(pickle.dumps(config)).settings == config.settings
    assert UGTCConfig.from_dict(config.to_dict()).settings == config.settings
    assert UGTCConfig.from_state(config.get_state()).settings == config.settings


def test_the_algorithm_takes_a_dictionary_as_tune_gives_it():
    with running(UGTC(small_config().to_dict())) as algorithm:
        algorithm.train()
        assert same(weights(algorithm), weights_after(1))


def assign_a_typo(config):
    config.gama = 0.9
    return config


@pytest.mark.parametrize(
    ("mistake", "mend"),
    [
        (lambda c: c.training(gama=0.9), "'gamma'"),
        (lambda c: c.update_from_dict({"gama": 0.9}), "'gamma'"),
        (assign_a_typo, "'gamma'"),
        (lambda c: c.env_runners(num_env_runner=0), "'num_env_runners'"),
        (lambda c: c.rl_module(model_config={"fcnet_hidden": [8]}), "'fcnet_hiddens'"),
        (lambda c: c.update_from_dict({"model_config": {"fcnet_hidden": [8]}}), "'fcnet_hiddens'"),
        (lambda c: c.rl_module(model_config=DefaultModelConfig(use_lstm=True)), "recurrent"),
        (lambda c: c.training(train_batch_size_per_learner=4000), "rollout_fragment_length"),
        (lambda c: c.training(vf_clip_param=10), "vf_clip_param"),
        (lambda c: c.training(gamma=2), "gamma=2"),
        (lambda c: c.environment(clip_rewards=True), "clip_rewards"),
        (lambda c: c.env_runners(batch_mode="complete_episodes"), "batch_mode"),
        (lambda c: c.update_from_dict({"resume": True}), "run_dir"),
        (lambda c: c.evaluation(evaluation_config={"gamma": 0.5}), "evaluation_config"),
        (lambda c: c.environment(action_mask_key="action_mask"), "action_mask_key"),
        (lambda c: c.fault_tolerance(max_num_env_runner_restarts=1000), "max_num_env_runner"),
        (lambda c: c.framework("tf2"), "torch"),
        (lambda c: c.training(sde_sample_freq=2), "needs use_sde=true"),
        (lambda c: c.evaluation(evaluation_duration_unit="timesteps"), "evaluation_duration_unit"),
        (lambda c: c.callbacks(on_env_runners_recreated=print), "on_env_runners_recreated"),
        (lambda c: c.multi_agent(policies={"default_policy": OWN_POLICY}), "multi-agent"),
        (lambda c: c.multi_agent(policies={"a", "b"}), "multi-agent"),
        (lambda c: c.environment(MultiAgentCartPole), "multi-agent"),
        (lambda c: c.environment("CartPoel-v1"), "'CartPole-v1'"),
        (lambda c: c.environment(env_config={"render_mod": None}), "'render_mode'"),
        (lambda c: c.environment(Constant, env_config={"lenght": 2}), "'length'"),
        (lambda c: c.environment(gym.make("CartPole-v1")), "no env id or class"),
        (lambda c: UGTCConfig("ppo"), "environment"),
    ],
)
def test_what_would_be_ignored_is_refused_with_the_mend(mistake, mend):
    with pytest.raises(InputError, match=mend):
        mistake(cartpole()).build_algo().stop()


def test_a_trials_unknown_key_is_refused_before_it_starts():
    with pytest.raises(InputError, match="did you mean 'entropy_coeff'"):
        UGTC.default_resource_request(cartpole().to_dict() | {"entropy_coef": 0.1})


def test_lines_from_a_stock_script_that_change_nothing_are_accepted():
    config = cartpole().framework("torch").evaluation(evaluation_config={"explore": False})
    config.api_stack(enable_rl_module_and_learner=True, enable_env_runner_and_connector_v2=True)
    config.validate()
    assert config.settings == cartpole().settings


def test_callbacks_are_called_and_their_metrics_reported():
    calls = []

    class Watcher(RLlibCallback):
        def on_algorithm_init(self, **_):
            calls.append("init")

        def on_train_result(self, *, metrics_logger, result, **_):
            metrics_logger.log_value("own", 2.0)
            result["added"] = True

    config = small_config(evaluation_interval=1)
    config.callbacks(Watcher, on_evaluate_end=lambda **_: calls.append("evaluated"))
    with running(config.build_algo()) as algorithm:
        result = algorithm.train()
    assert (calls, result["own"], result["added"]) == (["init", "evaluated"], 2, True)


@pytest.mark.parametrize("wrap", [lambda kind: kind, lambda kind: lambda: kind()])
def test_a_callback_that_would_never_be_called_is_refused(wrap):
    class Watcher(RLlibCallback):
        def on_learn_on_batch(self, **_):
            pass

    with pytest.raises(InputError, match="on_learn_on_batch"):
        cartpole().callbacks(wrap(Watcher)).build_algo()


def test_each_of_rllibs_attributes_works_or_is_refused_by_name():
    new = cartpole()
    bookkeeping = {"given", "foreign", "algo_class", "_is_frozen"}
    names = vars(new).keys() - bookkeeping - set(_OPTIONS)
    assert len(names) > 150
    for name in names:
        config = UGTCConfig.from_state(new.get_state())
        setattr(config, name, "another value")
        with pytest.raises(InputError, match=re.escape(name.strip("_").removesuffix("_str"))):
            config.validate()


@pytest.mark.parametrize("builder", BUILDERS)
def test_no_argument_of_rllibs_builders_vanishes(builder):
    """Each changes the config, which the test above covers, or raises."""
    parameters = inspect.signature(getattr(AlgorithmConfig, builder)).parameters.values()
    names = [p.name for p in parameters if p.kind != p.VAR_KEYWORD and p.name != "self"]
    before, vanished = cartpole().to_dict(), []
    for name in [*names, "no_such_argument"]:
        outcomes = set()
        for value in (True, False, 7, {"a": 7}):
            try:
                outcomes.add(getattr(cartpole(), builder)(**{name: value}).to_dict() == before)
            except Exception:
                outcomes.add(False)
        if outcomes == {True}:
            vanished.append(name)
    assert vanished == []


def test_an_env_config_changed_in_place_counts():
    config = small_config(env=Constant)
    config.env_config["length"] = 2
    with running(config.build_algo()) as algorithm:
        assert algorithm.train()["env_runners"]["episode_len_mean"] == 2


@pytest.mark.parametrize(
    "env",
    [
        Constant,
        lambda config: Constant(config["length"]),
        partial(lambda config, key: Constant(config[key]), key="length"),
        "toy_envs:Constant",
        "toy_envs:ToyConstant-v0",
        "registered_with_tune",
    ],
    ids=["class", "creator", "partial", "module:Class", "module:Id", "tune's registry"],
)
def test_every_way_to_name_an_env_passes_it_the_env_config(env):
    register_env("registered_with_tune", lambda config: Clock(config))
    config = {"length": 2, "stride": 0} if env == "registered_with_tune" else {"length": 2}
    with trained(0, env=env, env_config=config) as algorithm:
        assert algorithm.train()["env_runners"]["episode_len_mean"] == 2
