"""Putting the three parts into a stock `PPOConfig`."""

import copy
from dataclasses import asdict, is_dataclass, replace
from typing import Any

from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.core.rl_module.apis import SelfSupervisedLossAPI
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.utils import force_list

from rllib_ugtc.errors import InputError
from rllib_ugtc.rllib.stock.connector import estimate_on_env_runner, never_trained
from rllib_ugtc.rllib.stock.learner import CriticLearner
from rllib_ugtc.rllib.stock.module import KEY, CriticRLModule
from rllib_ugtc.rllib.stock.settings import critic_settings


def attach(config: PPOConfig, method: str = "ugtc", **settings: Any) -> PPOConfig:
    """Give RLlib's PPO the critics of `method`: "ugtc", "lt" or "ugtc-lt". Returns `config`.

    `settings` are those of the critics, such as `lambda_slow` or `pseudo_population`. Call it
    after naming an RLModule spec or a Learner class of your own; other calls may come in any order.
    """
    if not isinstance(config, PPOConfig):
        raise InputError(f"attach needs RLlib's PPOConfig, and was given {type(config).__name__}")
    _check_supported(config)
    specs = _all_with_critics(config, method, settings)
    config.learners(learner_class=_with_critic_learner(config.learner_class))
    config.rl_module(rl_module_spec=specs)
    return config.callbacks(
        on_algorithm_init=_including(config.callbacks_on_algorithm_init, _check_built),
        on_sample_end=_including(config.callbacks_on_sample_end, estimate_on_env_runner),
    )


def with_critics(spec: RLModuleSpec | None, method: str = "ugtc", **settings: Any) -> RLModuleSpec:
    """The spec of a `CriticRLModule` around `spec`'s module, or around PPO's default one."""
    spec = spec or RLModuleSpec()
    given: Any = spec.model_config or {}
    model_config = asdict(given) if is_dataclass(given) else dict(given)  # type: ignore[arg-type]
    wrapped = model_config.get(KEY) or {  # an earlier call's critics are replaced
        "module_class": spec.module_class or DefaultPPOTorchRLModule,
        "catalog_class": spec.catalog_class,
    }
    model_config[KEY] = wrapped | {"settings": critic_settings(method, settings)}
    return replace(spec, module_class=CriticRLModule, model_config=model_config, catalog_class=None)


def _all_with_critics(
    config: PPOConfig, method: str, settings: dict[str, Any]
) -> RLModuleSpec | MultiRLModuleSpec:
    specs = config._rl_module_spec  # the public property drops a MultiRLModuleSpec's blanks
    if not isinstance(specs, MultiRLModuleSpec):
        return with_critics(specs, method, **settings)
    specs, trained = copy.copy(specs), config.policies_to_train
    named = dict.fromkeys(config.policies if config.is_multi_agent else (), RLModuleSpec())
    specs.rl_module_specs = dict(specs.rl_module_specs)
    for module_id, spec in (named | specs.rl_module_specs).items():
        kind = spec.module_class or DefaultPPOTorchRLModule
        if issubclass(kind, TorchRLModule) and not (
            never_trained(trained, module_id) or issubclass(kind, SelfSupervisedLossAPI)
        ):
            specs.rl_module_specs[module_id] = with_critics(spec, method, **settings)
    return specs


def _with_critic_learner(learner: type) -> type:
    if issubclass(learner, CriticLearner):
        return learner
    if learner is PPOTorchLearner:
        return CriticLearner
    if not issubclass(learner, PPOTorchLearner):
        raise InputError(f"learner_class={learner.__name__} must derive from PPOTorchLearner")
    return type(learner.__name__, (CriticLearner, learner), {})


def _including(callbacks: Any, ours: Any) -> list[Any]:
    return [*(callback for callback in force_list(callbacks) if callback is not ours), ours]


def _check_supported(config: PPOConfig) -> None:
    for name in ("enable_rl_module_and_learner", "enable_env_runner_and_connector_v2"):
        if not getattr(config, name):
            raise InputError(f"{name}=False selects RLlib's old API stack; attach needs the new")


def _check_built(*, algorithm: Any, **_: Any) -> None:
    """Under another Learner the critics would never learn, and nothing would say so."""
    config = algorithm.config
    _check_supported(config)
    if not issubclass(config.learner_class, CriticLearner):
        raise InputError(
            f"learner_class={config.learner_class.__name__} was set after attach, and does not "
            "train the critics; call attach after it, or derive it from CriticLearner"
        )
