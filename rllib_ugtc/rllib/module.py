"""The RLModule that carries the actor, the critics and the normalisers."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tree
from gymnasium import Space
from pyarrow.fs import LocalFileSystem
from ray.rllib.core import DEFAULT_MODULE_ID, Columns
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule

from rllib_ugtc.agent.agent import Agent, load_arrays, to_arrays
from rllib_ugtc.rllib.distributions import EnvActions, distribution_class, distribution_inputs
from rllib_ugtc.settings.schema import Settings


class UGTCRLModule(TorchRLModule):
    """Its forward methods take raw observations and give the env's own actions, under `actions`.

    They give `action_dist_inputs` too, for `get_inference_action_dist_cls()`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with _own_deprecation_hidden():
            super().__init__(*args, **kwargs)

    def setup(self) -> None:
        spaces = self.observation_space, self.action_space
        settings = Settings.model_validate(self.model_config["settings"])  # saved, it is a dict
        self.agent = Agent.untrained(settings, *spaces)
        self.model = self.agent.model

    def _forward(self, batch: dict[str, Any], explore: bool = False, **_: Any) -> dict[str, Any]:
        observations = _arrays(batch)
        return {
            Columns.ACTIONS: torch.as_tensor(self.agent.act(observations, explore)),
            Columns.ACTION_DIST_INPUTS: distribution_inputs(self.agent, observations),
        }

    def _forward_exploration(self, batch: dict[str, Any], **_: Any) -> dict[str, Any]:
        return self._forward(batch, explore=True)

    def get_inference_action_dist_cls(self) -> type[EnvActions]:
        return distribution_class(self.agent)

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> torch.Tensor:
        return torch.as_tensor(self.agent.value(_arrays(batch)))

    # RLlib's own pair would cast the normalisers' float64 to float32.
    def get_state(self, *_: Any, **__: Any) -> dict[str, np.ndarray]:
        return to_arrays(self.model)

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        load_arrays(self.model, state)

    def get_ctor_args_and_kwargs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """What a saved module is rebuilt from. It needs no env, whose arguments may be secret."""
        arguments, keywords = super().get_ctor_args_and_kwargs()
        settings: dict[str, Any] = dict(self.agent.settings, env_config={}, wrappers=())
        return arguments, keywords | {"model_config": {"settings": settings}}

    def save_for_rllib(self, checkpoint: Path) -> None:
        """Write the module where RLlib's checkpoints have it, for `RLModule.from_checkpoint`."""
        keywords = self.get_ctor_args_and_kwargs()[1]
        spec = RLModuleSpec(type(self), **keywords)
        with _own_deprecation_hidden():
            modules = MultiRLModuleSpec(rl_module_specs={DEFAULT_MODULE_ID: spec}).build()
        modules[DEFAULT_MODULE_ID].set_state(self.get_state())
        modules.save_to_path(
            checkpoint / "learner_group/learner/rl_module", filesystem=LocalFileSystem()
        )


def module_spec(settings: Settings, observation_space: Space, action_space: Space) -> RLModuleSpec:
    return RLModuleSpec(
        UGTCRLModule, observation_space, action_space, model_config={"settings": settings}
    )


def _arrays(batch: dict[str, Any]) -> Any:
    return tree.map_structure(np.asarray, batch[Columns.OBS])


@contextmanager
def _own_deprecation_hidden() -> Iterator[None]:
    """RLModule's constructor warns about a deprecated class that it uses itself."""
    logger = logging.getLogger("ray._common.deprecation")
    disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = disabled
