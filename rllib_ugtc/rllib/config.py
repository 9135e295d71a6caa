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
from ray.tune import PlacementGroupFactory
from ray.tune.registry import ENV_CREATOR, _global_registry

from rllib_ugtc.envs.source import EnvSource
from rllib_ugtc.errors import InputError
from rllib_ugtc.rllib.hooks import HOOKS, RUNNER_HOOKS, hooks_set
from rllib_ugtc.rllib.learner import UGTCLearner
from rllib_ugtc.rllib.pipelines import CONNECTORS
from rllib_ugtc.rllib.runner import ColumnarEnvRunner
from rllib_ugtc.settings.resolve import ELSEWHERE, check_name, merged, resolve, setting_of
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


def _builder(name: str) -> Any:
    """RLlib's method of that name, taking any of the settings as well."""
    stock = getattr(AlgorithmConfig, name)
    parameters = inspect.signature(stock).parameters

    def build(self: UGTCConfig, **values: Any) -> UGTCConfig:
        theirs = {k: v for k, v in values.items() if k in parameters and k not in _SETTINGS}
        if theirs.get("evaluation_config") == {"explore": False}:  # as evaluation always is
            del theirs["evaluation_config"], values["evaluation_config"]
        self.update_from_dict(
            {k: v for k, v in values.items() if k in ELSEWHERE or k not in theirs}
        )
        return stock(self, **theirs) if theirs else self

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
        self.given = {} if method is None else {"method": method}

    @classmethod
    def of(cls, settings: Settings, /, **changes: Any) -> Self:
        """A config that repeats `settings`, whatever the presets say by now."""
        own = {name: value for name, value in settings if applies(name, settings.parts)}
        return cls(preset=False).update_from_dict(own | changes)

    training = _builder("training")
    env_runners = _builder("env_runners")
    learners = _builder("learners")
    resources = _builder("resources")
    evaluation = _builder("evaluation")
    debugging = _builder("debugging")
    reporting = _builder("reporting")
    checkpointing = _builder("checkpointing")
    _environment = _builder("environment")
    _rl_module = _builder("rl_module")

    def environment(self, env: Any = None, **values: Any) -> Self:
        return self._environment(**values, **({} if env is None else {"env": env}))

    def rl_module(self, *, model_config: Any = None, **values: Any) -> Self:
        if dataclasses.is_dataclass(model_config):
            stock = vars(type(model_config)())  # type: ignore[misc]
            fields = vars(model_config).items()
            model_config = {k: v for k, v in fields if k in _SETTINGS or v != stock[k]}
        for name in model_config or {}:
            check_name(name)
        return self._rl_module(**(model_config or {}), **values)

    def update_from_dict(self, config_dict: Mapping[str, Any]) -> Self:
        own = {key: value for key, value in config_dict.items() if setting_of(key) in _SETTINGS}
        self.given = merged(self.given, own)
        for key, value in config_dict.items():
            if key in own:
                continue
            name = self._translate_special_keys(key, warn_deprecated=False)
            if f"_{name}" in CONNECTORS:
                name = f"_{name}"
            if name == "model_config":
                self.rl_module(model_config=value)
                continue
            # Tune adds keys of its own, named like `__trial_info__`.
            if name in ELSEWHERE or not (name in vars(self) or name.startswith("__")):
                check_name(name)
            setattr(self, name, value)
        return self

    def to_dict(self) -> dict[str, Any]:
        """What differs from a new config. `settings.as_dict()` has every setting's value."""
        return copy.deepcopy(self.given | self._changed())

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS and "given" in vars(self):
            super().__setattr__("given", self.given | {name: value})
        else:
            super().__setattr__(name, value)

    __setitem__ = __setattr__

    def __getattr__(self, name: str) -> Any:
        if name not in _SETTINGS or "given" not in vars(self):
            raise AttributeError(f"UGTCConfig has no attribute {name!r}")
        if name == "env_config":  # kept, as scripts change it in place
            return self.given.setdefault(name, {})
        return self.given[name] if name in self.given else getattr(self.settings, name)

    @property
    def settings(self) -> Settings:
        env = self.given.get("env") or ""
        if not isinstance(env, str):
            named = env if hasattr(env, "__qualname__") else type(env)  # a partial has no name
            env = f"{named.__module__}:{named.__qualname__}"
        return resolve(self.given | {"env": env}, preset=self.preset)

    def validate(self) -> None:
        env = self.given.get("env")
        if not (env and isinstance(env, str)) and not callable(env):
            raise InputError(f"env={env!r} is no env id or class; call .environment('CartPole-v1')")
        self.settings  # noqa: B018 - reading them checks them
        for name in self._changed():
            if name in _OPTIONS:
                continue
            if name in ELSEWHERE or name not in _pristine():
                check_name(name)
            raise InputError(f"RLlib's {name.strip('_')} is not supported; leave it unset")
        for hook in hooks_set(self):
            if hook not in HOOKS:
                raise InputError(f"the callback {hook} is not supported; use one of {HOOKS}")
        if self.resume and self.run_dir is None:
            raise InputError("resume=True has no folder to go on from; set run_dir")

    def env_source(self) -> EnvSource:
        settings, env = self.settings, self.env
        if not isinstance(env, str):
            source = EnvSource(settings.env, env, settings.env_config)
        elif _global_registry.contains(ENV_CREATOR, env):
            source = EnvSource(env, _global_registry.get(ENV_CREATOR, env), settings.env_config)
        else:
            source = EnvSource.find(env, settings.env_config)
        return dataclasses.replace(source, num_workers=settings.num_env_runners)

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
        skipped = ("given", "class", "algo_class", "policies", "_is_frozen")
        return {
            name: value
            for name, value in vars(self).items()
            if name not in skipped and not name.startswith("__")
            if name not in new or value != new[name]
        } | (
            {} if _specs(self.policies) == _specs(new["policies"]) else {"policies": self.policies}
        )


def _specs(policies: Any) -> Any:
    """RLlib keeps each either as a PolicySpec or as its state."""
    if not isinstance(policies, dict):
        return policies
    return {k: v.get_state() if isinstance(v, PolicySpec) else v for k, v in policies.items()}


@cache
def _pristine() -> dict[str, Any]:
    return UGTCConfig().__dict__
