"""Oracles, and short ways to small runs."""

import contextlib
import io
import logging
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from rllib_ugtc import cli

TESTS = Path(__file__).parent
SMALL = {"num_envs_per_env_runner": 4, "rollout_fragment_length": 8, "fcnet_hiddens": [16]}


def loop_gae(rewards, values, next_values, terminated, truncated, gamma, lambda_):
    """GAE on [T, N] columns, one number at a time."""
    rewards, values, next_values = (np.asarray(x, float) for x in (rewards, values, next_values))
    advantages = np.zeros_like(rewards)
    for env in range(rewards.shape[1]):
        later = 0.0
        for t in reversed(range(len(rewards))):
            bootstrap = 0.0 if terminated[t, env] else next_values[t, env]
            if terminated[t, env] or truncated[t, env]:
                later = 0.0
            error = rewards[t, env] + gamma * bootstrap - values[t, env]
            later = advantages[t, env] = error + gamma * lambda_ * later
    return advantages


def loop_ugtc(rewards, values, next_values, terminated, truncated, gamma, typical=None):
    """The paper's advantage and gate, from values [1 + M, T, N] with the fast critic first."""
    values, next_values = np.asarray(values, float), np.asarray(next_values, float)
    ends = terminated, truncated
    fast = loop_gae(rewards, values[0], next_values[0], *ends, gamma, 0.80)
    slow = loop_gae(rewards, values[1:].mean(0), next_values[1:].mean(0), *ends, gamma, 0.99)
    sigma = values[1:].std(0, ddof=1)
    gate = 1 / (1 + np.exp(5 * (sigma / (typical or sigma.mean()) - 1)))
    return gate * slow + (1 - gate) * fast, gate


def small_config(method="ugtc-ppo", env="CartPole-v1", **settings):
    from rllib_ugtc import UGTCConfig

    config = UGTCConfig(method, preset=False).environment(env)
    epochs = {"num_epochs": 2} if method.endswith(("ppo", "a2c")) else {}
    return config.update_from_dict(SMALL | epochs | settings)


@contextlib.contextmanager
def running(algorithm):
    try:
        yield algorithm
    finally:
        algorithm.stop()


@contextlib.contextmanager
def trained(iterations, method="ugtc-ppo", env="CartPole-v1", **settings):
    with running(small_config(method, env, **settings).build_algo()) as algorithm:
        for _ in range(iterations):
            algorithm.train()
        yield algorithm


def weights(algorithm):
    return algorithm.get_module().get_state()


def weights_after(iterations, method="ugtc-ppo", env="CartPole-v1", **settings):
    with trained(iterations, method, env, **settings) as algorithm:
        return weights(algorithm)


def same(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[k], second[k]) for k in first)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def ugtc(*arguments):
    """Run the command in this process, and give what a shell would see."""
    out, err, status = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.multiple(sys, argv=["ugtc", *map(str, arguments)], path=list(sys.path)),
        mock.patch.object(logging.root, "handlers", []),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            cli.main()
        except SystemExit as stop:
            status = stop.code or 0
    if isinstance(status, str):
        status, _ = 1, print(status, file=err)
    return Outcome(status, out.getvalue(), err.getvalue())


def sets(**settings):
    """`--set` arguments for a small run."""
    return [word for k, v in (SMALL | settings).items() for word in ("--set", f"{k}={v}")]


def python(code, *arguments, cwd=None, env=None):
    """Run code in a fresh interpreter that can import the package and these helpers."""
    path = os.pathsep.join(map(str, (TESTS.parent, TESTS)))
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        cwd=cwd,
        env={**(os.environ if env is None else env), "PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done
