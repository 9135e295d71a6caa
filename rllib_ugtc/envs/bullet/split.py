"""A PyBullet batch whose envs are shared out among processes, as its physics holds the GIL.

Each env has its own world and its own seed, so the split changes no result.
"""

import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import pairwise
from multiprocessing.connection import Connection, Pipe
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, create_empty_array

from rllib_ugtc.envs.bullet.tasks import make_bullet
from rllib_ugtc.errors import EnvError

AWAKE_SECONDS = 5e-4


class _Helper:
    """A process that holds one batch. It ends when its pipe does, however this process ends."""

    def __init__(self, env_id: str, count: int) -> None:
        self.env_id, self.count, self.owes = env_id, count, False
        self.pipe, far = Pipe()
        with far:  # `multiprocessing` would run the user's script again in the child
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, env_id, str(count), str(far.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
                pass_fds=[far.fileno()],
                start_new_session=True,  # out of Ctrl-C's reach
            )

    def ask(self, *request: Any) -> None:
        self.owes = True
        with suppress(BrokenPipeError):  # `answer` tells
            self.pipe.send(request)

    def answer(self) -> Any:
        try:
            result, self.owes = _receive(self.pipe), False
        except EOFError, ConnectionError:
            raise EnvError(f"a process that steps {self.env_id} has died") from None
        return result

    def renewed(self) -> _Helper:
        self.close()
        return _Helper(self.env_id, self.count)

    def close(self) -> None:
        self.pipe.close()
        self.process.kill()
        self.process.wait()


class SplitBatch(VectorEnv):
    """This process steps the first share itself, while helpers step the others."""

    metadata = {"autoreset_mode": AutoresetMode.DISABLED}  # noqa: RUF012

    def __init__(self, env_id: str, num_envs: int, processes: int) -> None:
        self.num_envs = num_envs
        edges = [num_envs * part // processes for part in range(processes + 1)]
        self.first, *self.others = (slice(*pair) for pair in pairwise(edges))
        self.helpers = [_Helper(env_id, share.stop - share.start) for share in self.others]
        self.own = make_bullet(env_id, self.first.stop)
        self.single_observation_space = self.own.single_observation_space
        self.single_action_space = self.own.single_action_space
        self.spec = self.own.spec
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observations: Any = create_empty_array(self.single_observation_space, num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        if not options:  # after an exception, a pipe may hold any part of a message
            self.helpers = [helper.renewed() if helper.owes else helper for helper in self.helpers]
        mask = options["reset_mask"] if options else np.ones(self.num_envs, bool)
        busy = [
            (h, share)
            for h, share in zip(self.helpers, self.others, strict=True)
            if mask[share].any()
        ]
        for helper, share in busy:
            helper.ask(seed and seed[share], mask[share].tolist())
        observations = self.observations = self.observations.copy()
        observations[self.first] = _reset(self.own, seed and seed[self.first], mask[self.first])
        for helper, share in busy:
            observations[share] = helper.answer()
        return observations, {}

    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict]:
        for helper, share in zip(self.helpers, self.others, strict=True):
            helper.ask(actions[share].tobytes())
        own = _step(self.own, actions[self.first])
        data = b"".join([own, *(helper.answer() for helper in self.helpers)])
        table = np.frombuffer(data).reshape(self.num_envs, -1)
        self.observations = table[:, 3:].astype(np.float32)
        return self.observations, table[:, 0], table[:, 1] > 0, table[:, 2] > 0, {}

    def close_extras(self, **kwargs: Any) -> None:
        for helper in self.helpers:
            helper.close()
        self.own.close()


def _receive(pipe: Connection) -> Any:
    """Waking a core takes as long as stepping a robot, so this stays awake for a short while."""
    watch, deadline = select.poll(), time.perf_counter() + AWAKE_SECONDS
    watch.register(pipe, select.POLLIN)
    while not watch.poll(0) and time.perf_counter() < deadline:
        os.sched_yield()
    return pipe.recv()


def _reset(batch: VectorEnv, seeds: Any, mask: Any) -> np.ndarray:
    return batch.reset(seed=seeds, options={"reset_mask": mask})[0]


def _step(batch: VectorEnv, actions: np.ndarray) -> bytes:
    """Rows of float64. Arrays would take longer to pickle than a robot takes to step."""
    observations, *outcomes, _ = batch.step(actions)
    return np.column_stack([*outcomes, observations]).tobytes()


def _serve(env_id: str, count: int, pipe: Connection) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the run still has its iteration to finish
    batch = make_bullet(env_id, count)
    with suppress(EOFError, ConnectionError):
        while True:
            match _receive(pipe):
                case (actions,):
                    pipe.send(_step(batch, np.frombuffer(actions, np.float32).reshape(count, -1)))
                case (seeds, mask):
                    pipe.send(_reset(batch, seeds, mask))


if __name__ == "__main__":
    _serve(sys.argv[1], int(sys.argv[2]), Connection(int(sys.argv[3])))
