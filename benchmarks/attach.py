"""RLlib's own PPO with `attach`: its speed against stock PPO's, its returns, and its intervals.

python -m benchmarks.attach [speed|returns|coverage] [--repeats 3] [--clock wall|cpu]
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.core import Columns
from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole

from rllib_ugtc import attach
from rllib_ugtc.rllib.instance import connect, shut_down

METHODS = (None, "ugtc", "lt", "ugtc-lt")
# Envs and training settings. With few epochs, stock PPO is at its fastest and critics weigh most.
WORKLOADS: dict[str, tuple[int, dict[str, Any]]] = {
    "30 epochs": (1, {"train_batch_size_per_learner": 512}),
    "4 epochs": (16, {"num_epochs": 4, "minibatch_size": 500}),
}
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
# For learning, with `vf_clip_param` lifted: its default would hold back stock PPO's critic alone.
TRAINING = {
    "train_batch_size_per_learner": 1000,
    "num_epochs": 6,
    "minibatch_size": 250,
    "lr": 1e-3,
    "gamma": 0.98,
    "lambda_": 0.95,
    "vf_clip_param": np.inf,
}


def configure(env: Any, envs: int, seed: int, training: dict[str, Any]) -> PPOConfig:
    """In one process. What is not named here is RLlib's default."""
    config = PPOConfig().environment(env).debugging(seed=seed).training(**training)
    return config.env_runners(num_env_runners=0, num_envs_per_env_runner=envs)


@contextmanager
def built(config: PPOConfig, method: str | None) -> Iterator[Any]:
    algorithm = (attach(config, method) if method else config).build_algo()
    try:
        yield algorithm
    finally:
        algorithm.stop()


def speed(repeats: int, clock: Callable[[], float]) -> None:
    """On CartPole: the median of `repeats` iterations, taken in turn after a first one."""
    print("| Workload | Method | Steps/s | Share of stock |\n|---|---|---|---|")
    for workload, (envs, training) in WORKLOADS.items():
        found: dict[str | None, list[float]] = {method: [] for method in METHODS}
        with ExitStack() as stack:
            algorithms = {
                method: stack.enter_context(
                    built(configure("CartPole-v1", envs, 0, training), method)
                )
                for method in METHODS
            }
            for repeat in range(1 + repeats):
                for method in METHODS[:: -1 if repeat % 2 else 1]:
                    start = clock()
                    steps = algorithms[method].train()["env_runners"]["num_env_steps_sampled"]
                    found[method].append(steps / (clock() - start))
        medians = {method: statistics.median(each[1:]) for method, each in found.items()}
        for method, median in medians.items():
            share = median / medians[None]
            print(f"| {workload} | {method or 'stock'} | {median:,.0f} | {share:.2f} |", flush=True)


def returns(seeds: int, iterations: int = 20) -> None:
    """The mean return of the last training episodes, for each seed; of two agents, their mean."""
    print("| Task | Method | Returns |\n|---|---|---|")
    for agents, task in enumerate(("CartPole", "MultiAgentCartPole"), start=1):
        for method in METHODS:
            found = []
            for seed in range(seeds):
                config = configure("CartPole-v1", 8, seed, TRAINING)
                config.rl_module(model_config={"fcnet_hiddens": [64, 64]})
                config.reporting(metrics_num_episodes_for_smoothing=20)
                if agents == 2:
                    config.environment(MultiAgentCartPole, env_config={"num_agents": 2})
                    config.multi_agent(
                        policies={"0", "1"}, policy_mapping_fn=lambda agent, *_, **__: str(agent)
                    )
                with built(config, method) as algorithm:
                    last = [algorithm.train() for _ in range(iterations)][-1]
                found.append(f"{last['env_runners']['episode_return_mean'] / agents:.0f}")
            print(f"| {task} | {method or 'stock'} | {', '.join(found)} |", flush=True)


def coverage(seeds: int, iterations: int = 60) -> None:
    """Of 95% intervals, against the exact values of the final policy in all reachable states."""
    print("| Task | Method | Coverage | Width |\n|---|---|---|---|")
    for task, method in (("SlipperyGrid", "lt"), ("RandomMDP", "ugtc-lt")):
        env, covered, widths = f"rllib_ugtc.envs:{task}-v0", [], []
        mdp = gym.make(env).unwrapped.mdp
        live, states = mdp.reachable() & ~mdp.terminal, torch.eye(len(mdp.start))
        for seed in range(seeds):
            config = configure(env, 4, seed, TRAINING)
            config.rl_module(model_config={"fcnet_hiddens": [64, 64]})
            config.env_runners(env_to_module_connector=lambda *_, **__: FlattenObservations())
            with built(config, method) as algorithm:
                for _ in range(iterations):
                    algorithm.train()
                module = algorithm.get_module()
            logits = module.forward_inference({Columns.OBS: states})[Columns.ACTION_DIST_INPUTS]
            truth = mdp.values(logits.softmax(1).numpy(), config.gamma)[live]
            _, low, high = module.value_interval(states.numpy()[live])
            covered.append(f"{np.mean((low < truth) & (truth < high)):.2f}")
            widths.append(np.mean(high - low))
        print(f"| {task} | {method} | {', '.join(covered)} | {np.mean(widths):.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "what", nargs="?", choices=("speed", "returns", "coverage"), default="speed"
    )
    parser.add_argument("--repeats", type=int, default=3, help="timed iterations, or seeds")
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits a busy machine")
    options = parser.parse_args()

    torch.set_num_threads(1)
    started = connect()
    try:
        if options.what == "speed":
            speed(options.repeats, CLOCKS[options.clock])
        else:
            {"returns": returns, "coverage": coverage}[options.what](options.repeats)
    finally:
        if started:
            shut_down()


if __name__ == "__main__":
    main()
