"""Trains many small runs and assesses their intervals, keeping each result as it comes."""

import argparse
import json
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.command import print_header
from rllib_ugtc import Agent, UGTCConfig
from rllib_ugtc.agent.calibration.scores import score
from rllib_ugtc.agent.calibration.truth import Truth, tabulate, true_values
from rllib_ugtc.envs.source import EnvSource

Figures = dict[str, float]


def own_values(agent: Agent) -> Truth:
    return true_values(agent, EnvSource.find(agent.settings.env, agent.settings.env_config))


class Row(NamedTuple):
    label: str
    settings: dict[str, Any]
    truth: Callable[[Agent], Truth] = own_values


def arguments(description: str, seeds: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seeds", type=int, default=seeds, help="how many, counted from 0")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--only", default="", help="only rows whose label has this text")
    parser.add_argument("--keep", type=Path, help="a JSON-lines file; runs in it are not redone")
    return parser.parse_args()


def run_rows(rows: Sequence[Row], options: argparse.Namespace) -> dict[str, list[Figures]]:
    """Each row's figures, one set for each seed, with any further seeds that were kept."""
    rows = [row for row in rows if options.only in row.label]
    lines = options.keep.read_text().splitlines() if options.keep and options.keep.exists() else []
    known = {(r.pop("row"), r.pop("seed")): r for r in map(json.loads, lines)}
    jobs = [(r, s) for r in rows for s in range(options.seeds) if (r.label, s) not in known]
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        results = pool.map(study, [row for row, _ in jobs], [seed for _, seed in jobs])
        for (row, seed), figures in zip(jobs, results, strict=True):
            known[row.label, seed] = figures
            if options.keep:
                with options.keep.open("a") as file:
                    print(json.dumps({"row": row.label, "seed": seed} | figures), file=file)
    return {row.label: [v for (label, _), v in known.items() if label == row.label] for row in rows}


def mean(results: Sequence[Figures], name: str) -> float:
    return float(np.mean([figures[name] for figures in results]))


def standard_error(results: Sequence[Figures], name: str) -> float:
    return float(np.std([figures[name] for figures in results]) / max(len(results) - 1, 1) ** 0.5)


def print_intervals(results: dict[str, list[Figures]]) -> None:
    print_header("Task", "Critic", "Seeds", "Coverage", "Width", "Interval score")
    for label, runs in results.items():
        print(
            f"| {label} | {len(runs)} "
            f"| {mean(runs, 'coverage'):.3f} ± {standard_error(runs, 'coverage'):.3f} "
            f"| {mean(runs, 'width'):.3g} | {mean(runs, 'interval_score'):.3g} |"
        )


def study(row: Row, seed: int) -> Figures:
    torch.set_num_threads(1)
    start = time.process_time()
    algorithm = (
        UGTCConfig()
        .update_from_dict(row.settings | {"seed": seed, "bullet_processes": 1})
        .build_algo()
    )
    for _ in range(algorithm.settings.iterations):
        algorithm.train()
    agent, seconds = algorithm.agent(), time.process_time() - start
    algorithm.stop()

    truth = row.truth(agent)
    points = torch.from_numpy(truth.points)
    if agent.settings.kept_samples:
        means, deviations = agent.beliefs(points)
    else:  # a deep ensemble: the mean and spread of its members
        network, members = agent.model.value_networks()
        values = agent.model.returns.restore(network(agent.model.inputs(points))[members, 0])
        means, deviations = values.mean(0), values.std(0)
    result = score(means.numpy(), deviations.numpy(), truth)
    figures = {name: value for name, value in result.items() if isinstance(value, float)}
    figures |= {"seconds": seconds, "optimal": float(_acts_optimally(agent, truth))}
    return {name: float(f"{value:.5g}") for name, value in figures.items()}


def _acts_optimally(agent: Agent, truth: Truth) -> bool:
    """Whether the most likely actions earn the optimal value from the start."""
    if (mdp := truth.mdp) is None:
        return False
    gamma, (_, policy) = agent.settings.gamma, tabulate(agent, mdp)
    greedy = np.eye(policy.shape[1])[policy.argmax(1)]
    own, best = (mdp.start @ mdp.values(p, gamma) for p in (greedy, mdp.optimal_policy(gamma)))
    return bool(np.isclose(own, best))
