"""What an env's code finds around it: random streams and a grad mode of its own."""

import random
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.vector import VectorEnv

from rllib_ugtc.core.seeding import GlobalStreams
from rllib_ugtc.envs.state import layers_of, members_of

_GRAD_MODE = "_ugtc_grad_mode"  # an attribute of each env that has changed it


class Isolation(GlobalStreams):
    """For a block in which envs are built, stepped or closed.

    The generators behind `space.sample()` are swapped like the global ones, because a space that
    is a class attribute is shared by training, evaluation and the caller.
    """

    def __init__(self, seed: int, envs: VectorEnv | None = None) -> None:
        super().__init__(seed)
        self.spaces = {} if envs is None else _spaces_of(envs)
        self.generators: dict[str, Any] = {
            place: np.random.default_rng([seed, zlib.crc32(place.encode())])
            for place in self.spaces
        }
        self._autograd = torch.inference_mode(False)  # which lifts no_grad too
        self._layers = [] if envs is None else _layers_in(envs)

    def __enter__(self) -> None:
        super().__enter__()
        self._autograd.__enter__()
        self._grad = all(vars(layer).get(_GRAD_MODE, True) for layer in self._layers)
        torch.set_grad_enabled(self._grad)

    def __exit__(self, *error: Any) -> None:
        if torch.is_grad_enabled() != self._grad:
            for layer in self._layers:
                vars(layer)[_GRAD_MODE] = not self._grad
        self._autograd.__exit__(*error)
        super().__exit__()

    def get_state(self) -> tuple[Any, ...]:
        """Outside a block, as is `set_state`."""
        return *self.states, self.generators

    def set_state(self, state: tuple[Any, ...]) -> None:
        """Runs of format 1 saved only the first two parts."""
        python, numpy, tensors, generators = *state, *self.get_state()[len(state) :]
        self.states = python, numpy, tensors
        self.generators |= {place: generators[place] for place in generators.keys() & self.spaces}

    def _swap(self) -> None:
        super()._swap()
        for place, space in self.spaces.items():
            space._np_random, self.generators[place] = self.generators[place], space._np_random


def take_grad_mode(env: Any, *, before: bool) -> None:
    """If building `env` has turned autograd off, keep that for its own blocks."""
    if before and not torch.is_grad_enabled():
        vars(env.unwrapped)[_GRAD_MODE] = False
        torch.set_grad_enabled(True)


def seed_own_generators(envs: VectorEnv, seed: int) -> None:
    """Replace those that spare envs hold. Seeding them in place could reach other copies."""
    makers: dict[type, Any] = {
        np.random.Generator: np.random.default_rng,
        np.random.RandomState: np.random.RandomState,
        random.Random: random.Random,
    }
    for layer in _layers_in(envs):
        for name, value in vars(layer).items():
            if type(value) in makers and name != "_np_random":
                vars(layer)[name] = makers[type(value)](zlib.crc32(f"{seed}.{name}".encode()))


@contextmanager
def shared_generators_kept(envs: VectorEnv) -> Iterator[None]:
    """Afterwards, put back each generator that the envs' classes or their modules hold."""
    kept: list[Any] = []
    for owner in _shared_by(_layers_in(envs)):
        for name, value in vars(owner).items():
            if isinstance(value, np.random.Generator):
                kept.append((owner, name, value, value.bit_generator.state))
            elif isinstance(value, np.random.RandomState | torch.Generator):
                kept.append((owner, name, value, value.get_state()))
            elif type(value) is random.Random:
                kept.append((owner, name, value, value.getstate()))
    yield
    for owner, name, value, state in kept:
        setattr(owner, name, value)
        if isinstance(value, np.random.Generator):
            value.bit_generator.state = state
        else:
            (value.setstate if isinstance(value, random.Random) else value.set_state)(state)


def _layers_in(envs: VectorEnv) -> list[Any]:
    return [layer for env in members_of(envs) or [envs] for layer in layers_of(env)]


def _shared_by(layers: list[Any]) -> list[Any]:
    """Their classes, and the modules of those."""
    classes = dict.fromkeys(kind for layer in layers for kind in type(layer).__mro__[:-1])
    modules = dict.fromkeys(sys.modules.get(kind.__module__) for kind in classes)
    return [*classes, *filter(None, modules)]


def _spaces_of(envs: VectorEnv) -> dict[str, Space]:
    """Each space that the envs hold or share, once, by a name that is the same in every process."""
    layers = _layers_in(envs)
    found: dict[int, tuple[str, Space]] = {}
    for number, owner in enumerate([*layers, *_shared_by(layers)]):
        for name, value in vars(owner).items():
            for index, leaf in enumerate(_leaves(value)):
                found.setdefault(id(leaf), (f"{number}.{name}.{index}", leaf))
    return dict(found.values())


def _leaves(value: Any) -> Iterator[Space]:
    if not issubclass(type(value), Space):  # `isinstance` would wake a module's lazy proxies
        return
    if isinstance(value, spaces.Dict | spaces.Tuple):
        for part in value.values() if isinstance(value, spaces.Dict) else value:
            yield from _leaves(part)
    elif hasattr(value, "_np_random"):
        yield value
