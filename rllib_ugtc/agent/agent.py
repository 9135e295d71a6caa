"""A trained policy, ready to act. Imports no Ray."""

import os
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from rllib_ugtc.agent.encoders import EncoderFactory
from rllib_ugtc.core.intervals.beliefs import MIN_BLOCKS, Beliefs, Evidence
from rllib_ugtc.core.models.actor_critic import Model
from rllib_ugtc.core.models.q_model import QModel
from rllib_ugtc.core.specs import GateSpec, ModelSpec, pick
from rllib_ugtc.envs.spaces import ActionCodec, Description, ObservationCodec, describe
from rllib_ugtc.errors import InputError
from rllib_ugtc.runs import checkpoint
from rllib_ugtc.settings.kinds import class_name
from rllib_ugtc.settings.schema import Settings


def to_arrays(module: torch.nn.Module) -> dict[str, np.ndarray]:
    """A copy of a module's state, each array in its own dtype."""
    return {name: value.to("cpu", copy=True).numpy() for name, value in module.state_dict().items()}


def load_arrays(module: torch.nn.Module, arrays: dict[str, np.ndarray]) -> None:
    try:
        module.load_state_dict({name: torch.tensor(value) for name, value in arrays.items()})
    except RuntimeError as error:  # as when an encoder's code has changed
        causes = " ".join(str(error).split("\n\t")[1:])
        raise InputError(f"the saved weights do not fit the networks: {causes}") from None


class Agent:
    """Takes the env's observations and gives the env's actions: one, or a vector env's batch."""

    def __init__(self, settings: Settings, observations: Description, actions: Description) -> None:
        self.settings = settings
        self.evidence: checkpoint.Arrays | None = None  # the pool and the return table
        self.observation_codec = ObservationCodec(observations)
        self.action_codec = ActionCodec(actions)
        if settings.use_sde and self.action_codec.choices:
            raise InputError(
                f"use_sde=true needs Box actions, and {settings.env}'s are discrete; remove it"
            )
        if settings.q and (self.action_codec.choices or not self.action_codec.bounded):
            discrete = bool(self.action_codec.choices)
            mend = "" if discrete else ", or bound them with gymnasium.wrappers.TransformAction"
            raise InputError(
                f"{settings.method} needs Box actions with finite bounds, and {settings.env}'s are "
                f"{'discrete' if discrete else 'unbounded'}; use "
                f"{replace(settings.parts, backbone='ppo')}{mend}"
            )
        codec = self.observation_codec
        encoders = None if settings.encoder == "mlp" else EncoderFactory(settings, codec)
        spec = pick(
            ModelSpec,
            settings,
            continuous_inputs=encoders.standardized if encoders else codec.continuous,
            build_encoder=encoders,
            bounded_actions=not self.action_codec.choices and self.action_codec.bounded,
            action_size=self.action_codec.size,
            action_choices=self.action_codec.choices,
            ugtc=pick(GateSpec, settings) if settings.parts.ugtc else None,
        )
        self.model: Model | QModel = QModel(spec) if spec.q else Model(spec)

    @classmethod
    def untrained(cls, settings: Settings, observations: Space[Any], actions: Space[Any]) -> Agent:
        return cls(settings, describe(observations), describe(actions))

    def act(
        self, observation: Any, explore: bool = False, generator: torch.Generator | None = None
    ) -> Any:
        """The most likely action or, with `explore`, one drawn from the policy."""
        encoded, single = self._encode(observation)
        noise = next(self.model.distribution.noise(1, len(encoded), generator)) if explore else None
        actions = self.action_codec.decode(self.model.act(encoded, noise).numpy())
        if not single:
            return actions
        return (
            actions[0].item()
            if actions.ndim == 1 and self.action_codec.choices
            else actions[0, ...]
        )

    def value(self, observation: Any) -> Any:
        """The critics' estimate of the discounted return, in reward units.

        Off-policy it is Q of the most likely action, and SAC's includes the entropy bonus.
        """
        encoded, single = self._encode(observation)
        values = self.model.value(self.model.points(encoded)).numpy()
        return values.item() if single else values

    def value_interval(self, observation: Any, level: float = 0.95) -> tuple[Any, Any, Any]:
        """(value, low, high) for the exploring policy's expected discounted return.

        The value is corrected by the returns seen in training, so it is nearer the truth than
        `value`'s, which reads the latest critic alone. Off-policy, the first action is the
        most likely one.
        """
        encoded, single = self._encode(observation)
        return self._interval(self.model.points(encoded), single, level)

    def q_interval(
        self, observation: Any, action: Any, level: float = 0.95
    ) -> tuple[Any, Any, Any]:
        """Likewise, for taking the env's `action` first. It counts rewards only, and no entropy."""
        if not self.settings.q:
            raise InputError(f"{self.settings.method} has no Q networks; use value_interval")
        encoded, single = self._encode(observation)
        action, codec = np.asarray(action), self.action_codec
        if action.size != len(encoded) * codec.size or not np.isfinite(action).all():
            raise ValueError(f"each observation needs one finite action of shape {codec.shape}")
        points = self.model.points(encoded, torch.from_numpy(codec.encode(action)))
        return self._interval(points, single, level)

    def _interval(self, points: torch.Tensor, single: bool, level: float) -> tuple[Any, Any, Any]:
        if not 0 < level < 1:
            raise InputError(f"level={level!r} must lie between 0 and 1, as 0.95 does")
        value, low, high = (part.numpy() for part in self.beliefs.interval(points, level))
        return (value.item(), low.item(), high.item()) if single else (value, low, high)

    @cached_property
    def beliefs(self) -> Beliefs:
        settings = self.settings
        if not settings.kept_samples:
            raise InputError(
                f"{settings.method} has no sampled critic, and so no value intervals; train with "
                f"{replace(settings.parts, lt=True)}"
            )
        if self.evidence is None:
            raise InputError("intervals need the kept samples: use algo.agent() or load_agent")
        evidence = Evidence(self.model, settings.kept_samples)
        load_arrays(evidence, self.evidence)
        if not evidence.suffices():
            raise InputError(
                f"this run is too short for value intervals, which need {MIN_BLOCKS} iterations of "
                "learning and many more to be narrow; train it for longer"
            )
        return Beliefs(self.model, evidence, settings.pseudo_population)

    @classmethod
    def of(cls, saved: checkpoint.Checkpoint, *, without_connectors: bool = False) -> Agent:
        if saved.connectors and not without_connectors:
            raise InputError(
                f"this policy was trained behind the connectors {', '.join(saved.connectors)}, "
                "which no checkpoint holds; give them to UGTC.from_checkpoint, or apply them "
                "yourself around load_agent(path, without_connectors=True)"
            )
        agent = cls(saved.settings, saved.observation_space, saved.action_space)
        load_arrays(agent.model, saved.arrays["model"])
        agent.evidence = saved.arrays.get("evidence")
        return agent

    def _encode(self, observation: Any) -> tuple[torch.Tensor, bool]:
        codec = self.observation_codec
        if (
            isinstance(observation, tuple)
            and codec.description["kind"] != "Tuple"
            and isinstance(observation[-1], dict)
        ):
            raise ValueError(
                "this is the pair that reset() returns; give its observation, not its info"
            )
        single = codec.is_single(observation)
        encoded = codec.encode([observation] if single else observation)
        if not np.isfinite(encoded).all():
            raise ValueError("the observation holds NaN or infinity")
        return torch.from_numpy(encoded), single


def load_agent(
    path: str | os.PathLike[str],
    *,
    best: bool = False,
    without_connectors: bool = False,
    encoder: type[torch.nn.Module] | None = None,
    encoder_config: dict[str, Any] | None = None,
) -> Agent:
    """Load the latest policy of a run folder, its `best` one, or a checkpoint.

    It runs no pickle and imports nothing that the file names, so a policy that was trained with an
    `encoder` needs that class again. `encoder_config` replaces entries of the saved one.
    """
    saved = checkpoint.load(path, best=best, groups=["model", "evidence"])
    settings = saved.settings
    if settings.encoder == "mlp" and encoder:
        raise InputError(f"{path} was trained without an encoder; leave out {class_name(encoder)}")
    if settings.encoder != "mlp":
        if encoder is None:
            raise InputError(
                f"{path} was trained with the encoder {settings.encoder}, and no checkpoint holds "
                "code; give that class, as in load_agent(path, encoder=Class)"
            )
        config = settings.encoder_config | (encoder_config or {})
        saved.settings = settings.model_copy(update={"encoder": encoder, "encoder_config": config})
    return Agent.of(saved, without_connectors=without_connectors)
