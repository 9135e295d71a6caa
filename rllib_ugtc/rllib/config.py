"""The settings, behind RLlib's builder methods."""

import copy
import dataclasses
import inspect
import os
from collections.abc import Mapping
from functools import cache
from typing import Any, Self

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.policy.policy import PolicySpec
from ray.rllib.utils.from_config import NotProvided
from ray.tune import PlacementGroupFactory
from ray.tune.registry import ENV_CREATOR, _global_registry

from rllib_ugtc.envs.naming import find_wrappers
from rllib_ugtc.envs.source import EnvSource
from rllib_ugtc.rllib.hooks import HOOKS, RUNNER_HOOKS, hooks_set
from rllib_ugtc.rllib.learner import UGTCLearner
from rllib_ugtc.rllib.pipelines import CONNECTORS
from rllib_ugtc.rllib.runner import ColumnarEnvRunner
from rllib_ugtc.settings.foreign import EMPTY, foreign, same
from rllib_ugtc.settings.resolve import merged, resolve, setting_of, unpacked
from rllib_ugtc.settings.schema import Settings, applies

_SETTINGS = Settings.model_fields
# What may differ from a new config besides the settings. A change to anything else is refused.
_OPTIONS = (
    "preset",
    "run_dir",
    "resume",
    "callbacks_class",
    *(f"callbacks_{hook}" for hook in HOOKS),
    *CONNECTORS,
    "episode_lookback_horizon",
    "custom_resources_per_env_runner",
    "custom_resources_per_learner",
    "local_gpu_idx",
    "log_level",
    "num_cpus_for_main_process",
    "placement_strategy",
)
_BOOKKEEPING = ("given", "foreign", "class", "algo_class", "_is_frozen")
# RLlib's attributes whose builder argument has another name.
_ARGUMENTS = {"framework_str": "framework", "_rl_module_spec": "rl_module_spec"}


def _builder(name: str) -> Any:
    """RLlib's method of that name, taking any of the settings as well."""
    stock = getattr(AlgorithmConfig, name)
    signature = inspect.signature(stock)

    def build(self: UGTCConfig, *positional: Any, **values: Any) -> UGTCConfig:
        if "given" not in vars(self):  # RLlib's constructor is calling
            return stock(self, *positional, **values)
        _, *named = signature.bind_partial(self, *positional).arguments.items()
        values = dict(named) | values
        return self.update_from_dict({k: v for k, v in values.items() if v is not NotProvided})

    build.__name__, build.__doc__ = name, f"Takes any setting.\n\n{stock.__doc__}"
    return build


class UGTCConfig(AlgorithmConfig):
    """An RLlib config for any method.

    It holds only what was `given`. Defaults and the preset fill in the rest when a setting is
    read, so the order of calls does not matter and each Tune trial gets its own task's preset.
    """

    given: dict[str, Any]

    def __init__(self, method: str | None = None, *, preset: bool = True) -> None:
        from rllib_ugtc.rllib.algorithm import UGTC

        super().__init__(algo_class=UGTC)
        for name in _SETTINGS:
            self.__dict__.pop(name, None)
        self.log_sys_usage, self.shuffle_batch_per_epoch = False, True
        self.preset = preset
        self.run_dir: str | os.PathLike[str] | None = None
        self.resume = False  # whether to go on from the newest checkpoint in `run_dir`
        # All that is neither a setting nor an option. `validate` refuses it at once, or lets it be.
        self.foreign: dict[str, Any] = {}
        self.given = {} if method is None else {"method": method}

    @classmethod
    def of(cls, settings: Settings, /, **changes: Any) -> Self:
        """A config that repeats `settings`, whatever the presets say by now."""
        own = {name: value for name, value in settings if applies(name, settings.parts)}
        env = changes.get("env")
        if isinstance(env, str) and env != settings.env and "env_config" in changes:
            del own["env_config"]  # another env has other arguments
        return cls(preset=False).update_from_dict(own).update_from_dict(changes)

    api_stack = _builder("api_stack")
    checkpointing = _builder("checkpointing")
    debugging = _builder("debugging")
    env_runners = _builder("env_runners")
    evaluation = _builder("evaluation")
    experimental = _builder("experimental")
    fault_tolerance = _builder("fault_tolerance")
    framework = _builder("framework")
    learners = _builder("learners")
    multi_agent = _builder("multi_agent")
    offline_data = _builder("offline_data")
    python_environment = _builder("python_environment")
    reporting = _builder("reporting")
    resources = _builder("resources")
    rl_module = _builder("rl_module")
    training = _builder("training")
    _environment = _builder("environment")

    def environment(self, env: Any = None, **values: Any) -> Self:
        return self._environment(**values, **({} if env is None else {"env": env}))

    def update_from_dict(self, config_dict: Mapping[str, Any]) -> Self:
        values = unpacked({key: _fields_set(key, value) for key, value in config_dict.items()})
        own = {key: value for key, value in values.items() if setting_of(key) in _SETTINGS}
        self.given = merged(self.given, own)
        for key, value in values.items():
            if key not in own:
                name = self._translate_special_keys(key, warn_deprecated=False)
                self._assign(f"_{name}" if f"_{name}" in CONNECTORS else name, value)
        return self

    def to_dict(self) -> dict[str, Any]:
        """What was given. `settings.as_dict()` has every setting's value."""
        return copy.deepcopy(self.given | self._changed() | self.foreign)

    def resolved(self) -> dict[str, Any]:
        """Every setting of the method, and the options: what builds this run again, elsewhere."""
        options = {k: v for k, v in self._changed().items() if k not in ("run_dir", "resume")}
        return type(self).of(self.settings, env=self.env).given | options

    def __setattr__(self, name: str, value: Any) -> None:
        if "given" in vars(self) and name in ("evaluation_config", "model", "model_config"):
            self.update_from_dict({name: value})
        else:
            self._assign(name, value)

    __setitem__ = __setattr__

    def _assign(self, name: str, value: Any) -> None:
        # Tune adds keys of its own, named like `__trial_info__`.
        if "given" not in vars(self) or name in _BOOKKEEPING or str(name).startswith("__"):
            super().__setattr__(name, value)
        elif name in _SETTINGS:
            self.given = self.given | {name: value}
        elif name in _OPTIONS:
            super().__setattr__(name, value)
        else:
            self.foreign = self.foreign | {_ARGUMENTS.get(name, name): value}
            if name in vars(self):
                super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name not in _SETTINGS or "given" not in vars(self):
            raise AttributeError(f"UGTCConfig has no attribute {name!r}")
        if name == "env_config":  # kept, as scripts change it in place
            return self.given.setdefault(name, {})
        if name == "env":
            return self.given.get(name)
        return self.given[name] if name in self.given else getattr(self.settings, name)

    @property
    def settings(self) -> Settings:
        return self._resolve({})

    @property
    def train_batch_size_per_learner(self) -> int:
        """For scripts that read it, or `total_train_batch_size`. RLlib's own would say 32."""
        settings = self.settings
        total = settings.minibatch_size if settings.replay else settings.rollout_steps
        return (total or 0) // max(settings.num_learners, 1)

    def validate(self) -> None:
        faults = {}
        env = self.given.get("env")
        if not (env and isinstance(env, str)) and not callable(env):
            faults["env"] = f"env={env!r} is no env id or class; call .environment('CartPole-v1')"
        for hook in hooks_set(self):
            if hook not in HOOKS:
                faults[f"callbacks_{hook}"] = (
                    f"the callback {hook} is not supported; use one of {HOOKS}"
                )
        if self.resume and self.run_dir is None:
            faults["resume"] = "resume=True has no folder to go on from; set run_dir"

        # What is changed in place, as `config.model["use_lstm"] = True` is, passes no setter.
        others = {k: v for k, v in self._changed().items() if k not in _OPTIONS} | self.foreign
        if "model" in others:
            faults["model"] = "model is not read; give its entries to .rl_module(model_config=...)"
        stock = _rllib_defaults()
        for name in [name for name in others if name in stock and not foreign(name)]:
            off = any(same(others[name], option) for option in (*EMPTY, False))
            del others[name]
            # A default that is on, or has a size, asks for something as much as any other value.
            if stock[name] or not off:
                faults[name] = f"RLlib's {name} is not supported; leave it unset"
        self._resolve(others, faults)

    def _resolve(self, others: dict[str, Any], faults: dict[str, str] | None = None) -> Settings:
        env = self.given.get("env") or ""
        if not isinstance(env, str):
            named = env if hasattr(env, "__qualname__") else type(env)  # a partial has no name
            env = f"{named.__module__}:{named.__qualname__}"
        return resolve(self.given | others | {"env": env}, preset=self.preset, faults=faults)

    def env_source(self) -> EnvSource:
        settings, env = self.settings, self.env
        if not isinstance(env, str):
            source = EnvSource(settings.env, env, settings.env_config)
        elif _global_registry.contains(ENV_CREATOR, env):
            source = EnvSource(env, _global_registry.get(ENV_CREATOR, env), settings.env_config)
        else:
            source = EnvSource.find(env, settings.env_config)
        wrappers = find_wrappers(settings.wrappers)
        return dataclasses.replace(source, num_workers=settings.num_env_runners, wrappers=wrappers)

    @property
    def runs_users_code(self) -> bool:
        return bool(hooks_set(self)) or any(vars(self)[name] for name in CONNECTORS)

    def bundles(self) -> tuple[dict[str, float], list[dict[str, float]]]:
        """The resources of the main process, and of each remote runner and learner."""
        settings = self.settings
        runner = {"CPU": settings.num_cpus_per_env_runner, **self.custom_resources_per_env_runner}
        learner = {"CPU": settings.num_cpus_per_learner, "GPU": settings.num_gpus_per_learner}
        learner |= self.custom_resources_per_learner
        own = {"CPU": self.num_cpus_for_main_process}
        if not settings.num_learners:
            own = learner | {"CPU": max(own["CPU"], learner["CPU"])}
        return own, [runner] * settings.num_env_runners + [learner] * settings.num_learners

    def placement(self) -> PlacementGroupFactory:
        own, actors = self.bundles()
        return PlacementGroupFactory([own, *actors], strategy=self.placement_strategy)

    def for_workers(self) -> AlgorithmConfig:
        """A stock config, as RLlib's runner and learner groups need, that carries the settings."""
        settings, config = self.settings, AlgorithmConfig()
        options = {name: vars(self)[name] for name in _OPTIONS}
        # Apart, or RLlib's Learner would build a pipeline that is never called.
        config.connectors = {name: options.pop(name) for name in CONNECTORS}
        config.hooks = hooks_set(self)
        config.needs_episodes = any(config.connectors.values()) or any(
            hook in RUNNER_HOOKS for hook in config.hooks
        )
        vars(config).update(dict(settings), **options, settings=settings)
        # Given a seed, RLlib would reseed the user's torch and switch it to its slow kernels.
        config.seed = None
        config.env_runner_cls, config._learner_class = ColumnarEnvRunner, UGTCLearner
        config.add_default_connectors_to_learner_pipeline = False
        return config

    def _changed(self) -> dict[str, Any]:
        new = _pristine()
        skipped = (*_BOOKKEEPING, "policies")
        return {
            _ARGUMENTS.get(name, name): value
            for name, value in vars(self).items()
            if name not in skipped and not name.startswith("__")
            if name not in new or value != new[name]
        } | (
            {} if _specs(self.policies) == _specs(new["policies"]) else {"policies": self.policies}
        )


def _fields_set(name: str, value: Any) -> Any:
    """Of RLlib's DefaultModelConfig, the fields that are settings here or that were changed."""
    if name not in ("model_config", "model_config_dict") or not dataclasses.is_dataclass(value):
        return value
    stock = vars(type(value)())  # type: ignore[misc]
    return {k: v for k, v in vars(value).items() if k in _SETTINGS or v != stock[k]}


def _specs(policies: Any) -> Any:
    """RLlib keeps each either as a PolicySpec or as its state."""
    if not isinstance(policies, dict):
        return policies
    return {k: v.get_state() if isinstance(v, PolicySpec) else v for k, v in policies.items()}


@cache
def _pristine() -> dict[str, Any]:
    return UGTCConfig().__dict__


@cache
def _rllib_defaults() -> dict[str, Any]:
    """By the names of RLlib's attributes and of its builders' arguments. None where it has none."""
    builders = (getattr(AlgorithmConfig, name, None) for name in vars(UGTCConfig))
    signatures = (inspect.signature(stock) for stock in builders if inspect.isfunction(stock))
    arguments = {name for signature in signatures for name in signature.parameters}
    return {name: _pristine().get(f"_{name}") for name in arguments} | _pristine()
