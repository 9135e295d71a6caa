"""Times one update on the CPU and on a GPU, with and without CUDA graphs.

Run `python -m benchmarks.gpu`; it needs only torch. An update is all that the Learner does with
a rollout, its transfer included. Each figure is a median of five, after four of warm-up.
"""

import math
import time
from statistics import median
from typing import Any
from unittest import mock

import torch

from benchmarks.synthetic import RATES, Exercise
from rllib_ugtc.core.acceleration import graphs

_WIDE = {"fcnet_hiddens": (256, 256), "fcnet_activation": "relu"}
_ZOO = _WIDE | {"length": 512, "minibatch_size": 128, "num_epochs": 20}
_REPLAY = _WIDE | {"length": 64, "total_envs": 1, "grad_clip": None, "inner_steps": 1}
CASES: list[tuple[str, str, dict[str, Any]]] = [
    *(("walker", method, {}) for method in ("ppo", "ugtc-ppo", "lt-ppo", "ugtc-lt-ppo")),
    ("walker-zoo", "ppo", _ZOO),
    *(("64 replay steps", method, _REPLAY) for method in ("sac", "td3", "ugtc-sac", "lt-sac")),
]


def milliseconds(method: str, device: str, changes: dict[str, Any]) -> float:
    exercise, times = Exercise(method, device, **changes), []
    for iteration in range(9):
        rollout, start = exercise.rollout(iteration), time.perf_counter()
        exercise.trainer.update(rollout, RATES, iteration)  # its diagnostics wait for the device
        times.append(1000 * (time.perf_counter() - start))
    return median(times[4:])


def main() -> None:
    torch.set_num_threads(1)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; milliseconds an update")
    print(f"{'':30}{'one core':>10}{'eager':>10}{'graphs':>10}{'eager/graphs':>14}")
    for workload, method, changes in CASES:
        cpu, graphed = (milliseconds(method, device, changes) for device in ("cpu", "cuda"))
        with mock.patch.object(graphs, "WARM_UP_CALLS", math.inf):
            eager = milliseconds(method, "cuda", changes)
        row = f"{cpu:10.1f}{eager:10.1f}{graphed:10.1f}{eager / graphed:14.1f}"
        print(f"{workload:18}{method:12}{row}", flush=True)


if __name__ == "__main__":
    main()
