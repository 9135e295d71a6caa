"""The RLModule that carries the actor, the critics and the normalisers."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import tree
from gymnasium import Space
from ray.rllib.core import Columns
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule

from rllib_ugtc.agent.agent import Agent, load_arrays, to_arrays
from rllib_ugtc.settings.schema import Settings


class UGTCRLModule(TorchRLModule):
    """Its forward methods take raw observations and give the env's own actions, under `actions`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with _own_deprecation_hidden():
            super().__init__(*args, **kwargs)

    def setup(self) -> None:
        spaces = self.observation_space, self.action_space
        self.agent = Agent.untrained(self.model_config["settings"], *spaces)
        self.model = self.agent.model

    def _forward(self, batch: dict[str, Any], explore: bool = False, **_: Any) -> dict[str, Any]:
        actions = self.agent.act(_arrays(batch), explore)
        return {Columns.ACTIONS: torch.as_tensor(actions)}

    def _forward_exploration(self, batch: dict[str, Any], **_: Any) -> dict[str, Any]:
        return self._forward(batch, explore=True)

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> torch.Tensor:
        return torch.as_tensor(self.agent.value(_arrays(batch)))

    # RLlib's own pair would cast the normalisers' float64 to float32.
    def get_state(self, *_: Any, **__: Any) -> dict[str, np.ndarray]:
        return to_arrays(self.model)

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        load_arrays(self.model, state)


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
