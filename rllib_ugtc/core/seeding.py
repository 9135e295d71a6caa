"""Random streams that never overlap among runs, workers or purposes.

A stream is a function of the run's seed, its purpose and counters such as the iteration. So there
is no generator state to save, and several learners draw the same numbers without talking.
"""

import random
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from numpy.random import SeedSequence


class Stream(IntEnum):
    WEIGHTS = 0
    ENVS = 1
    ACTIONS = 2
    GATE = 3
    UPDATE = 4
    EVALUATION = 5
    FINAL_EVALUATION = 6
    GLOBAL = 7
    CALIBRATION = 8
    CONSTRUCTION = 9


def seeds(seed: int, stream: Stream, *counters: int, count: int = 1) -> list[int]:
    sequence = SeedSequence(seed, spawn_key=(int(stream), *counters))
    return sequence.generate_state(count).tolist()


def generator(seed: int, stream: Stream, *counters: int) -> torch.Generator:
    return torch.Generator().manual_seed(seeds(seed, stream, *counters)[0])


class GlobalStreams:
    """Private states for the process-wide generators of `random`, NumPy and torch.

    Within a `with` block, code that draws from those generators draws from these states, and the
    next block goes on from there. The caller's states are put back after each.
    """

    def __init__(self, seed: int) -> None:
        self.states: tuple[Any, Any, Any] = (
            random.Random(seed).getstate(),
            np.random.RandomState(seed).get_state(),
            torch.Generator().manual_seed(seed).get_state().numpy(),
        )
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        self._gpus = [torch.Generator(f"cuda:{gpu}").manual_seed(seed).get_state() for gpu in gpus]

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()

    def _swap(self) -> None:
        python, numpy, tensors = self.states
        self.states = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(torch.from_numpy(tensors))
        for gpu, state in enumerate(self._gpus):
            self._gpus[gpu] = torch.cuda.get_rng_state(gpu)
            torch.cuda.set_rng_state(state, gpu)
