"""One core against two on the `walker` workload, and the cost model for more.

python -m benchmarks.scaling
"""

import argparse
import math
import os
import time
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import median
from typing import Any

import ray
import torch

from benchmarks.command import print_header
from benchmarks.workloads import WORKLOADS
from rllib_ugtc import UGTCConfig
from rllib_ugtc.core.acceleration.kernels import torch_threads
from rllib_ugtc.core.data.rollout import join
from rllib_ugtc.rllib import instance

WALKER = WORKLOADS["walker"]
TARGET = 1.6
ONE_CORE = "one core"
GRADIENT_STEPS = WALKER.epochs * WALKER.batch // WALKER.minibatch

_TWO_RUNNERS = {"num_env_runners": 2, "num_envs_per_env_runner": WALKER.envs // 2}
LAYOUTS: dict[str, dict[str, Any]] = {
    ONE_CORE: {},
    "`bullet_processes=2`, the default here": {"bullet_processes": 2},
    "num_threads=2": {"num_threads": 2},
    "1 runner, overlap_sampling": {"num_env_runners": 1, "overlap_sampling": True},
    "2 runners": _TWO_RUNNERS,
    "2 runners, overlap_sampling": _TWO_RUNNERS | {"overlap_sampling": True},
    "2 runners, 2 learners": _TWO_RUNNERS | {"num_learners": 2},
}


@dataclass
class Times:
    """Seconds of one iteration."""

    sampling: float
    learning: float

    @property
    def total(self) -> float:
        return self.sampling + self.learning


@dataclass
class Costs:
    """Seconds for one runner's rollout, but for `all_reduce`, which is for one gradient step."""

    sampling: float
    transfer: float  # sending weights, and receiving and joining the rollout
    learning: float
    wide_learning: float  # with the whole rollout in each minibatch
    preparation: float  # the part of learning that every learner repeats
    all_reduce: float

    def stages(self, runners: int, learners: int, wide: bool) -> dict[str, float]:
        """Seconds of each stage of an iteration. One learner lives in the main process."""
        steps = GRADIENT_STEPS * (1 if wide else runners)
        shared = (self.wide_learning if wide else self.learning) - self.preparation
        # However wide the minibatches, a gradient step costs at least what a narrow one does.
        least = steps * (self.learning - self.preparation) / GRADIENT_STEPS
        return {
            "transfer": runners * self.transfer * (1 if learners == 1 else 2),
            "learning": runners * self.preparation + max(runners * shared / learners, least),
            "all-reduce": steps * self.all_reduce * math.log2(learners),
        }

    def speed(self, runners: int, learners: int, wide: bool) -> float:
        """Env steps a second, with sampling overlapped."""
        busy = sum(self.stages(runners, learners, wide).values())
        return runners * WALKER.batch / max(self.sampling, busy)

    def plan(self, cores: int, wide: bool) -> tuple[int, int, str]:
        """The fewest runners and learners within 5% of the best speed, and what limits that."""
        speeds = {
            (runners, learners): self.speed(runners, learners, wide)
            for learners in (2**power for power in range(cores.bit_length()))
            for runners in range(1, cores - (learners if learners > 1 else 0))
        }
        fastest = max(speeds, key=speeds.__getitem__)
        stages = self.stages(*fastest, wide)
        idle = sum(stages.values()) <= self.sampling
        good = [layout for layout, speed in speeds.items() if speed >= 0.95 * speeds[fastest]]
        return *min(good, key=sum), "sampling" if idle else max(stages, key=stages.__getitem__)


def build(stack: ExitStack, method: str, **settings: Any) -> Any:
    given = {
        "env": WALKER.env,
        "num_envs_per_env_runner": WALKER.envs,
        "rollout_fragment_length": WALKER.length,
        "minibatch_size": WALKER.minibatch,
        "num_epochs": WALKER.epochs,
        "fcnet_hiddens": WALKER.hiddens,
        "fcnet_activation": WALKER.activation,
    }
    algorithm = UGTCConfig(method, preset=False).update_from_dict(given | settings).build_algo()
    stack.callback(algorithm.stop)
    return algorithm


def time_iterations(algorithm: Any, count: int) -> Times:
    """The mean of `count` iterations, after one that uses up a rollout sampled ahead."""
    algorithm.train()
    start = time.perf_counter()
    learning = sum(algorithm.train()["timers"]["learner_update_timer"] for _ in range(count))
    total = time.perf_counter() - start
    algorithm.env_runner_group.foreach_env_runner(bool)  # waits until the runners are idle
    return Times((total - learning) / count, learning / count)


def replay_one_rollout(runner: Any) -> None:
    rollout = runner.sample()
    runner.sample = lambda: rollout


def time_all_reduce(learner: Any) -> float:
    gradient, parallel = torch.zeros_like(learner.trainer.flat.gradient), learner.trainer.parallel
    parallel.sum_(gradient)
    start = time.perf_counter()
    for _ in range(GRADIENT_STEPS):
        parallel.sum_(gradient)
    return (time.perf_counter() - start) / GRADIENT_STEPS


def time_transfer(algorithm: Any, count: int = 100) -> float:
    """This process's CPU time: the runner's share of the work is spread over the runners."""
    start = time.process_time()
    with torch_threads(1):
        for iteration in range(count):
            (sample,) = algorithm._remote.collect(iteration, algorithm.module.get_state())
            join([sample.rollout] * 2)
    return (time.process_time() - start) / count


def measure_costs(stack: ExitStack, method: str, alone: Times, parallel: Any) -> Costs:
    def without_sampling(**settings: Any) -> Any:
        algorithm = build(stack, method, minibatch_size=WALKER.batch, **settings)
        algorithm.env_runner_group.foreach_env_runner(replay_one_rollout)
        return algorithm

    remote = without_sampling(num_env_runners=1)
    wide, once = (time_iterations(own, 10) for own in (remote, without_sampling(num_epochs=1)))
    epoch = (wide.learning - once.learning) / (WALKER.epochs - 1)
    return Costs(
        sampling=alone.sampling,
        transfer=time_transfer(remote),
        learning=alone.learning,
        wide_learning=wide.learning,
        preparation=max(once.learning - epoch, 0),
        all_reduce=max(r.get() for r in parallel.learner_group.foreach_learner(time_all_reduce)),
    )


def print_layouts(times: dict[str, Times]) -> None:
    print_header("Layout", "Steps/s", "To one core", "Sampling or waiting, ms", "Learning, ms")
    for name, own in times.items():
        print(
            f"| {name} | {WALKER.batch / own.total:,.0f} | {times[ONE_CORE].total / own.total:.2f} "
            f"| {own.sampling * 1e3:.0f} | {own.learning * 1e3:.0f} |"
        )
    best = times[ONE_CORE].total / min(own.total for own in times.values())
    print(f"\nThe target of {TARGET} is {'met' if best >= TARGET else 'missed'}.\n")


def print_model(costs: Costs) -> None:
    print_header("Cost", "ms")
    for name, seconds in vars(costs).items():
        print(f"| {name} | {seconds * 1e3:.2f} |")
    narrow, wide = (
        costs.sampling / (costs.transfer + learning)
        for learning in (costs.learning, costs.wide_learning)
    )
    print(
        f"\nProjection: one learner feeds {narrow:.1f} runners, {wide:.1f} if minibatches grow.\n"
    )
    print_header("Cores", "Minibatch", "Runners", "Learners", "Steps/s", "Limit")
    for cores in (10, 100, 1000):
        for grows in (False, True):
            runners, learners, limit = costs.plan(cores, grows)
            speed = costs.speed(runners, learners, grows)
            minibatch = WALKER.minibatch * (runners if grows else 1)
            print(
                f"| {cores:,} | {minibatch:,} | {runners} | {learners} | {speed:,.0f} | {limit} |"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", default="ugtc-ppo")
    parser.add_argument("--rounds", type=int, default=3, help="the median of these is reported")
    parser.add_argument("--iterations", type=int, default=5, help="timed in each round")
    arguments = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        parser.error("this needs two cores")
    os.sched_setaffinity(0, cores)  # which Ray's processes inherit

    instance.start_private(num_cpus=16)  # all layouts exist at once, and run one at a time
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        algorithms = {name: build(stack, arguments.method, **own) for name, own in LAYOUTS.items()}
        rounds: dict[str, list[Times]] = {name: [] for name in LAYOUTS}
        for number in range(arguments.rounds):
            for name in list(LAYOUTS)[:: -1 if number % 2 else 1]:
                rounds[name].append(time_iterations(algorithms[name], arguments.iterations))
        times = {
            name: Times(median(t.sampling for t in own), median(t.learning for t in own))
            for name, own in rounds.items()
        }
        print_layouts(times)
        parallel = algorithms["2 runners, 2 learners"]
        print_model(measure_costs(stack, arguments.method, times[ONE_CORE], parallel))


if __name__ == "__main__":
    main()
