"""Times `ugtc sweep`, from start-up to report, against its trials' training time per core.

python -m benchmarks.sweep_overhead [--trials 40] [--seconds 10] [--method M] [--env ID]
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from ray._private.utils import get_num_cpus

from benchmarks.command import ugtc

TARGET = 1.25
PILOT_STEPS = 30_000


def summaries(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(path.read_text()) for path in folder.rglob("summary.json")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--seconds", type=float, default=10, help="of training in each trial")
    parser.add_argument("--method", default="ppo")
    parser.add_argument("--env", default="CartPole-v1")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        pilot, file, out = (Path(scratch, name) for name in ("pilot", "sweep.yaml", "out"))
        ugtc("train", options.method, options.env, "--steps", PILOT_STEPS, "--out", pilot)
        (alone,) = summaries(pilot)
        speed = alone["env_steps"] / alone["train_seconds"]
        steps = round(options.seconds * speed)
        sweep = {"methods": options.method, "envs": options.env, "seeds": options.trials}
        file.write_text(json.dumps(sweep | {"steps": steps}))
        wall = ugtc("sweep", file, "--out", out)
        trials = summaries(out)

    cores = min(get_num_cpus(override_docker_cpu_warning=True), len(trials))
    training = sum(trial["train_seconds"] for trial in trials)
    shared_speed = sum(trial["env_steps"] for trial in trials) / training
    print(
        f"{len(trials)} trials of {options.method} on {options.env}, {steps:,} steps each\n"
        f"Training  {training:.1f} s in all, {training / cores:.1f} s for each of {cores} cores\n"
        f"Speed     {shared_speed:,.0f} steps/s in a trial, {speed:,.0f} in a run alone\n"
        f"Sweep     {wall:.1f} s\n"
        f"Ratio     {wall * cores / training:.3f} (target: at most {TARGET} for 40 trials of 10 s)"
    )


if __name__ == "__main__":
    main()
