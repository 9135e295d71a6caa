"""The RLModule that adds critics to another one."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.core import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor, nn

from rllib_ugtc.agent.agent import load_arrays, to_arrays
from rllib_ugtc.core.intervals.beliefs import MIN_BLOCKS, Beliefs, Evidence
from rllib_ugtc.core.models.critic_model import CriticModel
from rllib_ugtc.core.specs import GateSpec, ModelSpec, pick
from rllib_ugtc.envs.spaces import ObservationCodec, describe
from rllib_ugtc.errors import InputError
from rllib_ugtc.settings.resolve import resolve

KEY = "rllib_ugtc"  # of our entry in `model_config`, and the prefix of our arrays in the state


class CriticRLModule(TorchRLModule, ValueFunctionAPI):
    """The `wrapped` module acts and is trained by PPO, and `critic_model` gives the values.

    Build its spec with `with_critics`. Attributes that it lacks are the wrapped module's.
    """

    def setup(self) -> None:
        model_config = dict(self.model_config or {})
        if (own := model_config.pop(KEY, None)) is None:
            raise InputError("CriticRLModule has no module to wrap; get its spec from with_critics")
        self.wrapped = RLModuleSpec(
            own["module_class"],
            self.observation_space,
            self.action_space,
            inference_only=bool(self.inference_only),
            model_config=model_config,
            catalog_class=own["catalog_class"],
        ).build()
        self.settings = settings = resolve(own["settings"], preset=False)
        self.codec = _codec(self.observation_space)
        spec = pick(
            ModelSpec,
            settings,
            continuous_inputs=self.codec.continuous,
            action_size=0,
            action_choices=(),
            ugtc=pick(GateSpec, settings) if settings.parts.ugtc else None,
            seed=int(torch.randint(1 << 31, ())),  # RLlib seeds torch's global generator
        )
        model = CriticModel(spec)
        evidence = Evidence(model, settings.kept_samples) if settings.kept_samples else None
        # Not submodules: PPO's optimiser and DDP must not see them, and they stay on the CPU.
        self.__dict__.update(critic_model=model, evidence=evidence)
        self.critic_model: CriticModel
        self.evidence: Evidence | None
        self.beliefs: Beliefs | None = None  # made on demand; reset it when the evidence changes

    def set_discounts(self, gamma: float, lambda_: float) -> None:
        """Take these from the PPOConfig, which a module is not shown. UGTC has its own λs."""
        model = self.critic_model
        model.spec = replace(model.spec, gamma=gamma, lambda_=lambda_)
        if not model.spec.ugtc:
            model.critics.lambda_ = lambda_

    def encode(self, observations: Any, rows: Any = slice(None)) -> Tensor:
        """[rows, features], from a batch's observations [B, ...] or [B, T, ...], flattened."""
        depth = len(self._batch_shape(observations))
        arrays = tree.map_structure(lambda x: _array(x.flatten(0, depth - 1))[rows], observations)
        return torch.from_numpy(self.codec.encode(arrays))

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> Tensor:
        """In reward units, with no gradient: the Learner trains the critics apart from PPO."""
        observations = tree.map_structure(torch.as_tensor, batch[Columns.OBS])
        values = self.critic_model.value(self.encode(observations))
        return values.view(self._batch_shape(observations)).to(tree.flatten(observations)[0].device)

    def value_interval(self, observation: Any, level: float = 0.95) -> tuple[Any, Any, Any]:
        """(value, low, high) for the exploring policy's expected discounted return.

        Takes one observation or a batch, as this module sees them: after any connectors.
        """
        if not 0 < level < 1:
            raise InputError(f"level={level!r} must lie between 0 and 1, as 0.95 does")
        if self.evidence is None:
            raise InputError("ugtc has no sampled critic, and so no intervals; attach ugtc-lt")
        if not self.evidence.suffices():
            raise InputError(
                f"value intervals need {MIN_BLOCKS} iterations in the last quarter of training, "
                "and many more to be narrow; train this module for longer"
            )
        single = self.codec.is_single(observation)
        points = torch.from_numpy(self.codec.encode([observation] if single else observation))
        if not points.isfinite().all():
            raise ValueError("the observation holds NaN or infinity")
        if self.beliefs is None:
            population = self.settings.pseudo_population
            self.beliefs = Beliefs(self.critic_model, self.evidence, population)
        value, low, high = (part.numpy() for part in self.beliefs.interval(points, level))
        return (value.item(), low.item(), high.item()) if single else (value, low, high)

    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The wrapped module's state under its own keys, so that either loads the other's."""
        return self.wrapped.get_state(*args, **kwargs) | self.get_critic_state()

    def get_critic_state(self) -> dict[str, np.ndarray]:
        # RLlib's own conversion would cast the normalisers' float64 to float32.
        return to_arrays(self._critic_parts())

    def set_state(self, state: dict[str, Any]) -> None:
        own = {key: value for key, value in state.items() if key.startswith(f"{KEY}.")}
        self.wrapped.set_state({key: value for key, value in state.items() if key not in own})
        if own:
            self.set_critic_state(own)

    def set_critic_state(self, state: dict[str, np.ndarray]) -> None:
        load_arrays(self._critic_parts(), state)
        self.beliefs = None

    # The wrapped module switches between train and eval mode itself; twice would slow each step.
    def forward_inference(self, batch: dict[str, Any], **kwargs: Any) -> Any:
        return self._forward_inference(batch, **kwargs)

    def forward_exploration(self, batch: dict[str, Any], **kwargs: Any) -> Any:
        return self._forward_exploration(batch, **kwargs)

    def forward_train(self, batch: dict[str, Any], **kwargs: Any) -> Any:
        return self._forward_train(batch, **kwargs)

    def _forward_inference(self, batch: dict[str, Any], **kwargs: Any) -> Any:
        return self.wrapped.forward_inference(batch, **kwargs)

    def _forward_exploration(self, batch: dict[str, Any], **kwargs: Any) -> Any:
        return self.wrapped.forward_exploration(batch, **kwargs)

    def _forward_train(self, batch: dict[str, Any], **kwargs: Any) -> Any:
        return self.wrapped.forward_train(batch, **kwargs)

    def get_inference_action_dist_cls(self) -> Any:
        return self.wrapped.get_inference_action_dist_cls()

    def get_exploration_action_dist_cls(self) -> Any:
        return self.wrapped.get_exploration_action_dist_cls()

    def get_train_action_dist_cls(self) -> Any:
        return self.wrapped.get_train_action_dist_cls()

    def get_initial_state(self) -> Any:
        return self.wrapped.get_initial_state()

    def is_stateful(self) -> bool:
        return self.wrapped.is_stateful()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "wrapped":
                raise
            return getattr(self.wrapped, name)

    def _critic_parts(self) -> nn.Module:
        parts = nn.ModuleDict({"model": self.critic_model})
        if self.evidence:
            parts["evidence"] = self.evidence
        return nn.ModuleDict({KEY: parts})

    def _batch_shape(self, observations: Any) -> torch.Size:
        leaf = self.codec.leaves[0]
        first = leaf.pick(observations)
        return first.shape[: first.ndim - len(leaf.shape)]


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()


def _codec(space: Any) -> ObservationCodec:
    try:
        return ObservationCodec(describe(space))
    except InputError as error:
        raise InputError(f"the critics are MLPs on the module's observations: {error}") from None
