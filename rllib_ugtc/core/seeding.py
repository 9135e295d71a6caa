"""Random streams that never overlap among runs, workers or purposes.

A stream is a function of the run's seed, its purpose and counters such as the iteration. So there
is no generator state to save, and several learners draw the same numbers without talking.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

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


def seeds(seed: int, stream: Stream, *counters: int, count: int = 1) -> list[int]:
    sequence = SeedSequence(seed, spawn_key=(int(stream), *counters))
    return sequence.generate_state(count).tolist()


def generator(seed: int, stream: Stream, *counters: int) -> torch.Generator:
    return torch.Generator().manual_seed(seeds(seed, stream, *counters)[0])


def seed_globals(seed: int) -> None:
    """Seed the process-wide generators, which many envs draw from in place of their own."""
    random.seed(seed)
    np.random.seed(seed)


@contextmanager
def borrowed_globals(seed: int) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    seed_globals(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
