"""Times every method beside Stable-Baselines3 on many shapes: `python -m benchmarks.shapes`.

All of a shape's contestants live in this process, on one thread, and take turns. Each figure is
the median of their turns, as a ratio of env steps a second to Stable-Baselines3's plain backbone.
"""

import argparse
from contextlib import ExitStack
from statistics import median
from typing import Any

import torch

from benchmarks.command import print_header, print_row
from benchmarks.contestants import enter
from benchmarks.measure import speed, warm_up
from benchmarks.workloads import Workload
from rllib_ugtc.envs.quiet import quiet

VARIANTS = ("", "ugtc-", "lt-", "ugtc-lt-")
TURN_SECONDS = 0.25


def _ppo(env: str, envs: int, length: int, minibatch: int, *hiddens: int, **more: Any) -> Workload:
    return Workload(env, envs, length, minibatch, 4, seconds=TURN_SECONDS, hiddens=hiddens, **more)


def _a2c(env: str, envs: int, length: int, *hiddens: int) -> Workload:
    return Workload(env, envs, length, envs * length, 1, seconds=TURN_SECONDS, hiddens=hiddens)


def _replay(env: str, envs: int, minibatch: int, *hiddens: int, ratio: float = 1) -> Workload:
    return Workload(
        *(env, envs, max(16 // envs, 1), minibatch, ratio),
        seconds=TURN_SECONDS,
        random_steps=256,
        hiddens=hiddens,
        activation="relu",
    )


_REPLAY = [
    _replay("Pendulum-v1", 1, 32, 64),
    _replay("Hopper-v5", 8, 256, 400, 300),
    _replay("DictPendulum-v0", 1, 100, 200, 90, 50, 30),
    _replay("HalfCheetah-v5", 256, 4096, 128, 128, ratio=1 / 64),
]
SHAPES: dict[str, list[Workload]] = {
    "ppo": [
        _ppo("Acrobot-v1", 1, 512, 32, 64, 64),
        _ppo("Acrobot-v1", 256, 16, 4096, 32),
        _ppo("CartPole-v1", 256, 32, 4096, 200, 90, 50, 30),
        _ppo("Hopper-v5", 1, 512, 64, 64, 64),
        _ppo("Hopper-v5", 8, 128, 256, 400, 300, activation="relu"),
        _ppo("HalfCheetah-v5", 256, 16, 1024, 128, 64, 32),
        _ppo("DictPendulum-v0", 8, 128, 128, 100, 50, 25),
    ],
    "a2c": [
        _a2c("CartPole-v1", 1, 5, 64, 64),
        _a2c("Acrobot-v1", 8, 5, 32),
        _a2c("DictPendulum-v0", 8, 8, 200, 90, 50, 30),
        _a2c("Hopper-v5", 256, 5, 64, 64),
        _a2c("HopperBulletEnv-v0", 4, 8, 64, 64),
    ],
    "sac": _REPLAY,
    "td3": _REPLAY,
    "ddpg": _REPLAY[:2],
}


def race(backbone: str, workload: Workload, turns: int) -> list[float]:
    """Env steps a second of Stable-Baselines3, and then of each of VARIANTS."""
    names = [prefix + backbone for prefix in ("sb3-", *VARIANTS)]
    speeds: dict[str, list[float]] = {name: [] for name in names}
    with ExitStack() as exits, quiet():
        loops = {name: exits.enter_context(enter(name, workload, 0)).iterate for name in names}
        steps = {name: warm_up(loops[name], workload) for name in names}
        for turn in range(turns):
            for name in reversed(names) if turn % 2 else names:
                rate, steps[name] = speed(loops[name], workload, steps[name])
                speeds[name].append(rate)
    return [median(own) for own in speeds.values()]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shapes", description=__doc__)
    parser.add_argument("--backbones", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    header = ["Backbone", "Task", "Envs × steps", "Minibatch", "Layers", "SB3", "Plain"]
    print_header(*header, *(f"`{prefix}`" for prefix in VARIANTS[1:]))
    for backbone in options.backbones:
        for shape in SHAPES[backbone]:
            theirs, *ours = race(backbone, shape, options.turns)
            cells = [f"`{backbone}`", shape.env, f"{shape.envs} × {shape.length}", shape.minibatch]
            cells += [", ".join(map(str, shape.hiddens)), f"{theirs:,.0f}"]
            print_row(cells + [f"{own / theirs:.2f}" for own in ours])


if __name__ == "__main__":
    main()
