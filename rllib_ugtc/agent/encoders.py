"""A user's torch module as an encoder. It gets what a Stable-Baselines3 features extractor gets."""

import copy
import inspect
import pkgutil
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from rllib_ugtc.core import seeding
from rllib_ugtc.core.networks.encoder import Encoder
from rllib_ugtc.envs.spaces import Description, Leaf, ObservationCodec
from rllib_ugtc.errors import InputError
from rllib_ugtc.settings.kinds import class_name
from rllib_ugtc.settings.reading import UNSAVED
from rllib_ugtc.settings.schema import Settings

TRIAL_BATCHES = (3, 1)
_TAKEN = WeakIdKeyDictionary()  # the parameters that some encoder trains


def encoder_class(named: Any) -> type[nn.Module]:
    """A class itself, or the one that `module:Class` names, which is imported."""
    try:
        found = pkgutil.resolve_name(named) if isinstance(named, str) else named
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise InputError(
            f"cannot import encoder={named} ({error}); give module:Class for a class at the top of "
            "a module on your path or, from Python, the class itself"
        ) from None
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise InputError(f"encoder={class_name(named)} is no subclass of torch.nn.Module")
    return found


def _is_picture(description: Description) -> bool:
    return (
        description["kind"] == "Box"
        and description["dtype"] == "uint8"
        and len(description["shape"]) == 3
        and (set(description["low"]), set(description["high"])) == ({0}, {255})
    )


def _channels_first(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The order of a picture's axes. Its channels are the shortest."""
    return (0, 1, 2) if np.argmin(shape) == 0 else (2, 0, 1)


def _space(description: Description) -> spaces.Space:
    if "parts" in description:
        return spaces.Dict([(str(key), _space(part)) for key, part in description["parts"]])
    shape, dtype = tuple(description["shape"]), np.dtype(description["dtype"])
    if _is_picture(description):
        return spaces.Box(0, 255, [shape[axis] for axis in _channels_first(shape)], dtype)
    if description["kind"] == "Box":
        low, high = (np.array(description[end], dtype).reshape(shape) for end in ("low", "high"))
        return spaces.Box(low, high, shape, dtype)
    if description["kind"] == "MultiBinary":
        return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    counts, start = (np.reshape(description[key], shape) for key in ("counts", "start"))
    if not shape:
        return spaces.Discrete(int(counts), start=int(start))
    return spaces.MultiDiscrete(counts, start=start)


@dataclass
class _Part:
    leaf: Leaf
    picture: bool

    def shaped(self, flat: Tensor) -> Tensor:
        if self.leaf.counts is not None:  # one-hot
            return flat
        whole = flat.reshape(flat.shape[0], *self.leaf.shape)
        if not self.picture:
            return whole
        return whole.permute(0, *(1 + axis for axis in _channels_first(self.leaf.shape))) / 255


class EncoderFactory:
    """`ModelSpec.build_encoder`, for these settings and observations."""

    def __init__(self, settings: Settings, codec: ObservationCodec) -> None:
        self.kind, self.name = encoder_class(settings.encoder), class_name(settings.encoder)
        self.settings, self.description, self.inputs = settings, codec.description, codec.size
        self.parts = [_Part(leaf, _is_picture(self._described(leaf))) for leaf in codec.leaves]
        self.standardized = tuple(
            part.leaf.continuous and not part.picture
            for part in self.parts
            for _ in range(part.leaf.size)
        )

    def __call__(self, index: int) -> Encoder:
        seed = seeding.seeds(self.settings.seed, seeding.Stream.WEIGHTS, index)[0]
        # The trial also gives lazy layers their weights.
        with seeding.GlobalStreams(seed), torch.inference_mode(False), torch.no_grad():
            module = self._built()
            module.eval()
            size = self._tried(module)
        for name, value in module.state_dict(keep_vars=True).items():
            if cause := _unfit(value):
                raise InputError(f"encoder={self.name}: its {name} {cause}")
        self._check_embeddings(module)
        encoder = Encoder(module, self.unflatten, self.inputs, size, partial(self, index))
        for parameter in encoder.trained:
            _TAKEN[parameter] = None
        return encoder

    def unflatten(self, batch: Tensor) -> Any:
        """From [batch, features] to a tensor, or to dictionaries of them."""
        if "parts" not in self.description:
            return self.parts[0].shaped(batch)
        nest: dict[str, Any] = {}
        pieces = batch.split_with_sizes([part.leaf.size for part in self.parts], 1)
        for part, piece in zip(self.parts, pieces, strict=True):
            *outer, last = map(str, part.leaf.path)
            inner = nest
            for key in outer:
                inner = inner.setdefault(key, {})
            inner[last] = part.shaped(piece.contiguous())
        return nest

    def _check_embeddings(self, module: nn.Module) -> None:
        embeds = any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in module.modules())
        for part in self.parts if embeds and self.settings.normalize_observations else ():
            whole = "int" in self._described(part.leaf)["dtype"]
            if whole and part.leaf.continuous and not part.picture:
                raise InputError(
                    f"encoder={self.name} has an embedding, and {part.leaf.name} would reach it "
                    "standardised; set normalize_observations=false or, if it holds no indices, "
                    "declare it a floating-point Box"
                )

    def _described(self, leaf: Leaf) -> Description:
        description = self.description
        for key in leaf.path:
            description = dict(description["parts"])[key]
        return description

    def _built(self) -> nn.Module:
        config, space = self.settings.encoder_config, _space(self.description)
        if UNSAVED in repr(config):
            raise InputError(
                f"encoder_config={config} held values that are never saved; give it again, as in "
                "load_agent(path, encoder=..., encoder_config=...)"
            )
        try:
            inspect.signature(self.kind).bind(space, **config)
        except TypeError as error:
            raise InputError(
                f"encoder={self.name} is built as Class(observation_space, **encoder_config), "
                f"which fails with encoder_config={config}: {error}"
            ) from None
        try:  # on a copy, as two encoders must share no parameter
            return self.kind(space, **copy.deepcopy(config))
        except Exception as error:
            raise InputError(f"encoder={self.name} fails to be built: {error!r}") from error

    def _tried(self, module: nn.Module) -> int:
        """The number of its features."""
        sizes = set()
        for batch in TRIAL_BATCHES:
            given = self.unflatten(torch.zeros(batch, self.inputs))
            try:
                result = module(given)
            except Exception as error:
                raise InputError(
                    f"encoder={self.name} fails on a batch of {_outline(given)}: {error!r}"
                ) from error
            fits = isinstance(result, Tensor) and result.dtype == torch.float32
            if not (fits and result.ndim == 2 and len(result) == batch and result.numel()):
                raise InputError(
                    f"encoder={self.name} returns {_outline(result)} for {_outline(given)}; "
                    f"it must return float32 [{batch}, features]"
                )
            sizes.add(result.shape[1])
        if len(sizes) > 1:
            raise InputError(f"encoder={self.name} returns {sorted(sizes)} features, by batch size")
        return sizes.pop()


def _unfit(state: object) -> str | None:
    if not isinstance(state, Tensor):
        return "is no tensor, and a checkpoint holds nothing else; register it as a buffer"
    if nn.parameter.is_lazy(state):
        return "belongs to a lazy layer that forward never calls; remove that layer"
    if state in _TAKEN:
        return "is shared with another copy of it; make it in __init__, or copy.deepcopy it there"
    if state.dtype == torch.bfloat16 or (state.requires_grad and state.dtype != torch.float32):
        return f"is {state.dtype}; keep the module in float32"
    return None


def _outline(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_outline(part)}" for key, part in value.items()) + "}"
    return f"a {type(value).__name__}"
