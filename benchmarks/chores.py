"""Times all that is not training, beside Stable-Baselines3: `python -m benchmarks.chores`.

One thread, 64×64 networks, Pendulum-v1. Each figure is a median.
"""

import json
import shutil
import tempfile
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.policies import ActorCriticPolicy

from benchmarks.command import print_header, print_row, ugtc
from rllib_ugtc import UGTCConfig, UGTCModule, load_agent

ENV = "Pendulum-v1"
FEATURES = 17

Job = Callable[[], Any]
Chore = tuple[str, Job, Job | None]  # its name, ours, and Stable-Baselines3's


def agent_chores(scratch: Path) -> Iterator[Chore]:
    run, saved = scratch / "run", scratch / "theirs.zip"
    config = UGTCConfig("lt-ppo").environment(ENV).training(steps="100k", run_dir=run)
    algorithm = config.build_algo()
    while not algorithm.train()["done"]:
        pass
    peer, judge = PPO("MlpPolicy", ENV, device="cpu").learn(1), make_vec_env(ENV, 10)
    yield "Evaluate 10 episodes", algorithm.evaluate, lambda: evaluate_policy(peer, judge, 10)
    yield "Save", lambda: algorithm.save_to_path(scratch / "ours"), lambda: peer.save(saved)
    algorithm.stop()
    yield "`load_agent`", lambda: load_agent(run), lambda: PPO.load(saved, device="cpu")
    agent, one = load_agent(run), np.float32([1, 0, 0.5])
    many = np.random.default_rng(0).uniform(-1, 1, (10_000, 3)).astype(np.float32)
    for name, seen in (("one observation", one), ("10,000", many)):
        yield (
            f"`act`, {name}",
            lambda seen=seen: agent.act(seen),
            lambda seen=seen: peer.predict(seen, deterministic=True),
        )
        yield f"`value_interval`, {name}", lambda seen=seen: agent.value_interval(seen), None
    yield "Load, then a first `value_interval`", lambda: load_agent(run).value_interval(one), None


def plug_in_chore(length: int, envs: int) -> Chore:
    """Against one pass of Stable-Baselines3's critic over the whole rollout, and its GAE loop."""
    observations, rewards = torch.randn(length + 1, envs, FEATURES), torch.randn(length, envs)
    dones, plugin = torch.rand(length, envs) < 0.005, UGTCModule(FEATURES)
    spaces = Box(-1, 1, (FEATURES,)), Box(-1, 1, (1,))
    policy, buffer = ActorCriticPolicy(*spaces, float), RolloutBuffer(length, *spaces, n_envs=envs)
    buffer.rewards[:], buffer.episode_starts[1:] = rewards, dones[:-1]

    @torch.no_grad()
    def theirs() -> None:
        values = policy.predict_values(observations.flatten(0, 1)).view(-1, envs)
        buffer.values[:] = values[:-1]
        buffer.compute_returns_and_advantage(values[-1], dones[-1].numpy())

    def ours() -> None:
        plugin.compute_advantages(observations[:-1], observations[1:], rewards, dones)

    return f"The plug-in, {length:,} steps × {envs:,} envs", ours, theirs


def report_chore(scratch: Path) -> Chore:
    """Five methods, four tasks and 25 seeds: copies of one run, under other names."""
    methods, random = ["ppo", "a2c", "ugtc-ppo", "lt-ppo", "lt-a2c"], np.random.default_rng(0)
    summary = json.loads((scratch / "run" / "summary.json").read_text())
    for index in range(500):
        name = {"method": methods[index % 5], "env": f"Task{index % 4}-v0", "seed": index // 20}
        (trial := scratch / "trials" / str(index)).mkdir(parents=True)
        score = {"eval_return_mean": random.normal()}
        (trial / "summary.json").write_text(json.dumps(summary | name | score))
        (trial / "config.yaml").write_text(json.dumps(name))
        shutil.copy(scratch / "run" / "metrics.csv", trial)
    return "`ugtc report`, 500 trials", lambda: ugtc("report", scratch / "trials"), None


def chores(scratch: Path) -> Iterator[Chore]:
    yield "`ugtc --help`", lambda: ugtc("--help"), None
    yield from agent_chores(scratch)
    yield "`ugtc evaluate`", lambda: ugtc("evaluate", scratch / "run"), None
    yield "`ugtc export`", lambda: ugtc("export", scratch / "run", scratch / "a.onnx"), None
    yield from (
        plug_in_chore(*shape) for shape in ((2048, 1), (128, 16), (65_536, 16), (1024, 1024))
    )
    yield report_chore(scratch)


def timed(job: Job | None) -> str:
    if job is None:
        return ""
    job()
    calls = max(int(0.05 / timeit.timeit(job, number=1)), 1)
    seconds = median(timeit.repeat(job, number=calls, repeat=3)) / calls
    unit, size = ("µs", 1e-6) if seconds < 1e-3 else ("ms", 1e-3) if seconds < 1 else ("s", 1)
    return f"{seconds / size:.3g} {unit}"


def main() -> None:
    torch.set_num_threads(1)
    print_header("", "Ours", "SB3")
    with tempfile.TemporaryDirectory() as scratch:
        for name, ours, theirs in chores(Path(scratch)):
            print_row([name, timed(ours), timed(theirs)])


if __name__ == "__main__":
    main()
