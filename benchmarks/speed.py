"""Times training beside Stable-Baselines3, SBX and stock RLlib: `python -m benchmarks.speed`.

The figure is env steps per second over sampling and learning together, on one core and one thread,
after any random steps and one iteration of learning. All contestants get the same task, settings
and number of gradient steps. Ours normalise observations and returns; the peers are spared that.
Each measurement has its own process, and the order of contestants is reversed from one repeat to
the next. Needs Linux.
"""

import argparse
import json
import os
import platform
import sys
from collections.abc import Sequence
from dataclasses import asdict, astuple
from importlib.metadata import distributions
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.measure import Measurement, measure
from benchmarks.workloads import WORKLOADS

_LIBRARIES = ("rllib-ugtc", "ray", "stable-baselines3", "sbx-rl", "torch")


def race(workload: str, contestants: Sequence[str], repeats: int, core: int) -> dict[str, Any]:
    """Every measurement of one workload, their medians, and the ratios that have targets."""
    runs: dict[str, list[Measurement]] = {name: [] for name in contestants}
    for repeat in range(repeats):
        for name in reversed(contestants) if repeat % 2 else contestants:
            runs[name].append(measure(workload, name, repeat, core))
            speed = runs[name][-1].steps_per_second
            print(f"{workload} {repeat + 1}/{repeats} {name}: {speed:,.0f}", file=sys.stderr)
    medians = {
        name: Measurement(*map(median, zip(*map(astuple, own), strict=True)))
        for name, own in runs.items()
    }
    return {
        "contestants": {
            name: asdict(medians[name]) | {"runs": list(map(asdict, runs[name]))} for name in runs
        },
        "ratios": [
            {
                "of": ours,
                "to": rival,
                "ratio": medians[ours].steps_per_second / medians[rival].steps_per_second,
                **target._asdict(),
            }
            for (ours, rival), target in WORKLOADS[workload].targets.items()
            if ours in runs and rival in runs
        ],
    }


def table(workload: str, result: dict[str, Any]) -> str:
    lines = [f"{workload:<24}{'steps/s':>9}{'range':>19}{'start-up':>11}{'peak RSS':>12}"]
    for name, own in result["contestants"].items():
        speeds = [run["steps_per_second"] for run in own["runs"]]
        lines.append(
            f"  {name:<22}{own['steps_per_second']:>9,.0f}"
            f"{f'{min(speeds):,.0f} to {max(speeds):,.0f}':>19}"
            f"{own['startup_seconds']:>9.1f} s{own['peak_mib']:>8,.0f} MiB"
        )
    for row in result["ratios"]:
        ratio, bar, goal = row["ratio"], row["bar"], row["goal"]
        verdict = "goal met" if ratio >= goal else "bar met" if ratio >= bar else "BELOW THE BAR"
        pair = f"{row['of']} / {row['to']}"
        lines.append(f"  {pair:<22}{ratio:>9.2f}   bar {bar:<4g} goal {goal:<4g} {verdict}")
    return "\n".join(lines) + "\n"


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def _arguments() -> argparse.Namespace:
    cores = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; default: all")
    everyone = sorted({name for workload in WORKLOADS.values() for name in workload.entrants()})
    add("--contestants", nargs="+", choices=everyone, help="each where it has a target")
    add("--repeats", type=int, default=3, metavar="N", help="default: 3")
    add("--core", type=int, choices=cores, default=cores[-1], metavar="N", help="default: the last")
    add("--json", type=Path, metavar="FILE", help="also write every measurement to this file")
    arguments = parser.parse_args()
    for name in arguments.workloads:
        if name not in WORKLOADS:
            parser.error(f"unknown workload {name!r}; choose from {', '.join(WORKLOADS)}")
    names = arguments.workloads or WORKLOADS
    if not any(WORKLOADS[name].entrants(arguments.contestants) for name in names):
        parser.error(f"--contestants: none of them takes part in {', '.join(names)}")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: the folder {arguments.json.parent} does not exist")
    return arguments


def main() -> None:
    arguments = _arguments()
    versions = {name: found.version for name in _LIBRARIES for found in distributions(name=name)}
    report: dict[str, Any] = {"processor": _processor(), "versions": versions, "workloads": {}}
    print(report["processor"], *(f"{name} {v}" for name, v in versions.items()), sep=", ")
    for workload in arguments.workloads or WORKLOADS:
        if not (contestants := WORKLOADS[workload].entrants(arguments.contestants)):
            continue
        result = race(workload, contestants, arguments.repeats, arguments.core)
        report["workloads"][workload] = result
        print(table(workload, result), flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
