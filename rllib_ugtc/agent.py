"""A trained policy, ready to act. Imports no Ray."""

import os
from typing import Any

import numpy as np
import torch

from rllib_ugtc.core.model import Model
from rllib_ugtc.core.specs import GateSpec, ModelSpec, pick
from rllib_ugtc.envs.spaces import ActionCodec, Description, ObservationCodec
from rllib_ugtc.errors import InputError
from rllib_ugtc.runs import checkpoint
from rllib_ugtc.settings.schema import Settings


def to_arrays(module: torch.nn.Module) -> dict[str, np.ndarray]:
    """A copy of a module's state, each array in its own dtype."""
    return {name: value.to("cpu", copy=True).numpy() for name, value in module.state_dict().items()}


def load_arrays(module: torch.nn.Module, arrays: dict[str, np.ndarray]) -> None:
    module.load_state_dict({name: torch.tensor(value) for name, value in arrays.items()})


class Agent:
    """Takes the env's observations and gives the env's actions: one, or a vector env's batch."""

    def __init__(self, settings: Settings, observations: Description, actions: Description) -> None:
        self.settings = settings
        self.observation_codec = ObservationCodec(observations)
        self.action_codec = ActionCodec(actions)
        if settings.use_sde and self.action_codec.choices:
            raise InputError(
                f"use_sde=true needs Box actions, and {settings.env}'s are discrete; remove it"
            )
        self.model = Model(
            pick(
                ModelSpec,
                settings,
                continuous_inputs=self.observation_codec.continuous,
                action_size=self.action_codec.size,
                action_choices=self.action_codec.choices,
                ugtc=pick(GateSpec, settings) if settings.parts.ugtc else None,
            )
        )

    def act(
        self, observation: Any, explore: bool = False, generator: torch.Generator | None = None
    ) -> Any:
        """The most likely action or, with `explore`, one drawn from the policy."""
        encoded, single = self._encode(observation)
        noise = next(self.model.distribution.noise(1, len(encoded), generator)) if explore else None
        actions = self.action_codec.decode(self.model.act(encoded, noise).numpy())
        if not single:
            return actions
        return actions[0] if actions.ndim > 1 else actions[0].item()

    def value(self, observation: Any) -> Any:
        """The expected discounted return of the exploring policy, in reward units."""
        encoded, single = self._encode(observation)
        values = self.model.critics.long_horizon(self.model.values(encoded)).mean(0).numpy()
        return values.item() if single else values

    def _encode(self, observation: Any) -> tuple[torch.Tensor, bool]:
        codec = self.observation_codec
        single = codec.is_single(observation)
        encoded = codec.encode([observation] if single else observation)
        if not np.isfinite(encoded).all():
            raise ValueError("the observation holds NaN or infinity")
        return torch.from_numpy(encoded), single


def load_agent(path: str | os.PathLike[str], *, best: bool = False) -> Agent:
    """Load the latest policy of a run folder, its `best` one, or a checkpoint. Runs no pickle."""
    saved = checkpoint.load(path, best=best, groups=["model"])
    agent = Agent(saved.settings, saved.observation_space, saved.action_space)
    load_arrays(agent.model, saved.arrays["model"])
    return agent
