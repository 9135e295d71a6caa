"""What an env's code finds around it: random streams of its own, and torch with autograd on."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.vector import VectorEnv

from rllib_ugtc.core.seeding import GlobalStreams
from rllib_ugtc.envs.state import layers_of, members_of


class Isolation(GlobalStreams):
    """For a block in which envs are built, stepped or closed.

    The generators behind `space.sample()` are swapped like the global ones, because a space that
    is a class attribute is shared by training, evaluation and the caller.
    """

    def __init__(self, seed: int, envs: VectorEnv | None = None) -> None:
        super().__init__(seed)
        self.spaces = [] if envs is None else _spaces_of(envs)
        self.generators: list[Any] = np.random.default_rng(seed).spawn(len(self.spaces))
        self._autograd = torch.inference_mode(False)  # which lifts no_grad too

    def __enter__(self) -> None:
        super().__enter__()
        self._autograd.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._autograd.__exit__(*error)
        super().__exit__()

    def get_state(self) -> tuple[Any, ...]:
        """Outside a block, as is `set_state`."""
        return *self.states, self.generators

    def set_state(self, state: tuple[Any, ...]) -> None:
        """Runs of format 1 saved only the first two parts."""
        python, numpy, tensors, generators = *state, *self.get_state()[len(state) :]
        if len(generators) != len(self.spaces):
            raise ValueError("the saved envs had other spaces")
        self.states, self.generators = (python, numpy, tensors), generators

    def _swap(self) -> None:
        super()._swap()
        for index, space in enumerate(self.spaces):
            space._np_random, self.generators[index] = self.generators[index], space._np_random


def _spaces_of(envs: VectorEnv) -> list[Space]:
    """Each space that an env, a wrapper or their classes hold, once."""
    layers = [layer for env in members_of(envs) or [envs] for layer in layers_of(env)]
    classes = dict.fromkeys(kind for layer in layers for kind in type(layer).__mro__)
    held = (value for owner in (*layers, *classes) for value in vars(owner).values())
    return list({id(leaf): leaf for value in held for leaf in _leaves(value)}.values())


def _leaves(value: object) -> Iterator[Space]:
    if isinstance(value, spaces.Dict | spaces.Tuple):
        for part in value.values() if isinstance(value, spaces.Dict) else value:
            yield from _leaves(part)
    elif isinstance(value, Space) and hasattr(value, "_np_random"):
        yield value
