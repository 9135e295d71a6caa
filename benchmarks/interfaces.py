"""Times every method through Python, the command and Tune: `python -m benchmarks.interfaces`.

Each figure is env steps a second on Pendulum-v1, as a ratio to Stable-Baselines3's plain backbone.
For the command and Tune it is read off the run's log, between a quarter and the end of the run, so
it takes in all that they do between iterations.
"""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.command import print_header, print_row, ugtc
from benchmarks.contestants import our_settings
from benchmarks.shapes import VARIANTS, race
from benchmarks.workloads import Workload
from rllib_ugtc.runs.logs import read_table

ENV = "Pendulum-v1"
_REPLAY = Workload(ENV, 1, 16, 128, 1, random_steps=256, activation="relu"), 1500
JOBS = {  # a workload, and the steps of one run
    "ppo": (Workload(ENV, 8, 128, 64, 10), 20_000),
    "a2c": (Workload(ENV, 8, 8, 64, 1), 25_000),
    **dict.fromkeys(("sac", "td3", "ddpg"), _REPLAY),
}


def logged_speed(run: Path) -> float:
    table = read_table(run)
    steps, seconds = (
        table[name][len(table[name]) // 4 :] for name in ("env_steps", "wall_seconds")
    )
    return float(np.ptp(steps) / np.ptp(seconds))


def main() -> None:
    torch.set_num_threads(1)
    print_header("Method", "Python", "Command", "Tune")
    for backbone, (workload, steps) in JOBS.items():
        theirs, *ours = race(backbone, replace(workload, seconds=0.25), turns=3)
        methods = [prefix + backbone for prefix in VARIANTS]
        settings = {method: our_settings(method, workload, 0) for method in methods}
        with tempfile.TemporaryDirectory() as scratch:
            file, out = Path(scratch, "file.yaml"), Path(scratch, "sweep")
            shared = {k: v for k, v in settings[backbone].items() if k != "seed"}
            sweep = {"methods": methods, "envs": ENV, "steps": steps, "max_concurrent_trials": 1}
            file.write_text(json.dumps(sweep | {"settings": shared}))
            ugtc("sweep", file, "--out", out)
            for method, in_python in zip(methods, ours, strict=True):
                trial, run = out / ENV / method / "seed0", Path(scratch, method)
                ugtc("train", method, ENV, "--config", trial / "config.yaml", "--out", run)
                speeds = in_python, logged_speed(run), logged_speed(trial)
                print_row([f"`{method}`", *(f"{speed / theirs:.2f}" for speed in speeds)])


if __name__ == "__main__":
    main()
