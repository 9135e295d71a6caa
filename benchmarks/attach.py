"""The speed of RLlib's own PPO with `attach`, as a share of its speed without.

python -m benchmarks.attach [--workload NAME] [--repeats 3] [--clock wall|cpu]
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from ray.rllib.algorithms.ppo import PPOConfig

from rllib_ugtc import attach
from rllib_ugtc.rllib.instance import connect, shut_down

TARGET = 0.8
METHODS = (None, "ugtc", "lt", "ugtc-lt")
# With few epochs and many envs, stock PPO is at its fastest and the critics weigh most.
WORKLOADS = {
    "default": (1, {}),
    "light": (16, {"num_epochs": 4, "minibatch_size": 500}),
}
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


def configure(workload: str, method: str | None) -> PPOConfig:
    """CartPole in one process. What is not named here is RLlib's default."""
    envs, training = WORKLOADS[workload]
    config = PPOConfig().environment("CartPole-v1").debugging(seed=0).training(**training)
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=envs)
    return attach(config, method) if method else config


def speeds(workload: str, repeats: int, clock: Callable[[], float]) -> dict[str | None, float]:
    """Env steps a second: the median of `repeats` iterations, taken in turn after a first one."""
    algorithms = {method: configure(workload, method).build_algo() for method in METHODS}
    found: dict[str | None, list[float]] = {method: [] for method in METHODS}
    try:
        for repeat in range(1 + repeats):
            for method in METHODS[:: -1 if repeat % 2 else 1]:
                start = clock()
                steps = algorithms[method].train()["env_runners"]["num_env_steps_sampled"]
                found[method].append(steps / (clock() - start))
    finally:
        for algorithm in algorithms.values():
            algorithm.stop()
    return {method: statistics.median(each[1:]) for method, each in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workload", choices=WORKLOADS, help="default: all")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits a busy machine")
    options = parser.parse_args()

    torch.set_num_threads(1)
    started = connect()
    try:
        print(
            f"| Workload | Method | Steps/s | Share of stock (target {TARGET}) |\n|---|---|---|---|"
        )
        for workload in [options.workload] if options.workload else WORKLOADS:
            found = speeds(workload, options.repeats, CLOCKS[options.clock])
            for method, speed in found.items():
                share = speed / found[None]
                print(f"| {workload} | {method or 'stock'} | {speed:,.0f} | {share:.2f} |")
    finally:
        if started:
            shut_down()


if __name__ == "__main__":
    main()
