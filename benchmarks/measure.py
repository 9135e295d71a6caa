"""One measurement of one contestant on one workload, in a process of its own."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.workloads import WORKLOADS, Workload

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


@dataclass
class Measurement:
    steps_per_second: float
    startup_seconds: float  # from the start of the process to its first env step
    peak_mib: float  # of the training process; the daemons of stock RLlib's instance come on top


def measure(workload: str, contestant: str, seed: int, core: int) -> Measurement:
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "result.json")
        order = json.dumps([workload, contestant, seed, core, time.time()])
        child = subprocess.run(
            [sys.executable, "-m", "benchmarks.measure", order, result],
            cwd=Path(__file__).parents[1],
            env=os.environ | _ONE_THREAD,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if child.returncode:
            raise RuntimeError(f"{contestant} failed on {workload}:\n{child.stdout[-4000:]}")
        return Measurement(**json.loads(result.read_text()))


def _pin(core: int) -> None:
    """Hold every thread of this process to one core. Daemons started earlier stay free to move."""
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), {core})


def warm_up(iterate: Callable[[], int], workload: Workload) -> int:
    """Go past any random steps and one iteration of learning. Gives the env steps so far."""
    while (steps := iterate()) < workload.random_steps + workload.batch:
        pass
    return steps


def speed(iterate: Callable[[], int], workload: Workload, before: int) -> tuple[float, int]:
    """Env steps a second from `before` steps on, and the steps at the end."""
    start, iterations, seconds = time.perf_counter(), 0, 0.0
    while iterations < workload.iterations or seconds < workload.seconds:
        steps = iterate() - before
        iterations, seconds = iterations + 1, time.perf_counter() - start
    wanted = iterations * workload.batch
    if not wanted <= steps <= 1.02 * wanted:  # stock RLlib overshoots by a few steps
        raise RuntimeError(f"{steps} env steps were taken in place of {wanted}")
    return steps / seconds, before + steps


def _run(name: str, contestant: str, seed: int, core: int, launched: float) -> Measurement:
    from benchmarks.contestants import enter

    workload, first_step = WORKLOADS[name], 0.0
    if contestant.startswith("sbx"):  # JAX sizes its thread pools by the cores that it finds
        _pin(core)
    with enter(contestant, workload, seed) as (iterate, envs):

        def step_once(actions: Any) -> Any:
            nonlocal first_step
            first_step = time.time()
            del envs.step
            return envs.step(actions)

        envs.step = step_once
        _pin(core)
        rate, _ = speed(iterate, workload, warm_up(iterate, workload))
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Measurement(rate, first_step - launched, peak_kib / 1024)


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(asdict(_run(*json.loads(sys.argv[1])))))
