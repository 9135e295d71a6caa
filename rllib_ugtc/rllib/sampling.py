"""Gathers one rollout from each remote runner, replacing those that die or hang."""

import logging
import time
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError
from ray.rllib.env.env_runner_group import EnvRunnerGroup

from rllib_ugtc.rllib.runner import Harvest
from rllib_ugtc.runs.checkpoint import Arrays
from rllib_ugtc.settings.schema import Settings

ATTEMPTS = 3


class RemoteSampling:
    """Calls the actors directly: `foreach_env_runner` would swallow an env's own exception."""

    def __init__(self, group: EnvRunnerGroup, settings: Settings) -> None:
        self.actors = list(group._worker_manager.actors().values())
        self.settings = settings
        self.ahead: tuple[int, list[Any]] | None = None  # the iteration being sampled, and calls
        self.restarts = 0

    def collect(self, iteration: int, weights: Arrays) -> list[Harvest]:
        shared = ray.put(weights)
        if self.ahead is None or self.ahead[0] != iteration:
            self.ahead = self._request(iteration, shared)
        calls = self.ahead[1]
        # Queued before the wait, so that no runner idles between its two rollouts.
        self.ahead = (
            self._request(iteration + 1, shared) if self.settings.overlap_sampling else None
        )
        return [self._wait(index, call, iteration, shared) for index, call in enumerate(calls)]

    def restart_episodes(self) -> None:
        self.ahead = None
        ray.get([actor.restart_episodes.remote() for actor in self.actors])

    def stop(self) -> None:
        """Let the runners close their envs, but do not wait long for one that hangs."""
        if ray.is_initialized():
            calls = [actor.stop.remote() for actor in self.actors]
            ray.wait(calls, num_returns=len(calls), timeout=5)
            for actor in self.actors:
                ray.kill(actor)

    def _request(self, iteration: int, weights: Any) -> tuple[int, list[Any]]:
        return iteration, [actor.collect.remote(iteration, weights) for actor in self.actors]

    def _wait(self, index: int, call: Any, iteration: int, weights: Any) -> Harvest:
        actor, timeout = self.actors[index], self.settings.sample_timeout_s
        for _ in range(ATTEMPTS):
            try:
                return ray.get(call, timeout=timeout)
            except RayTaskError:
                raise
            except ray.exceptions.GetTimeoutError:
                fault = f"gave no rollout within sample_timeout_s={timeout:g}"
                ray.kill(actor, no_restart=False)
            except RayActorError:
                fault = "died"
            fault = f"runner {index + 1} of {self.settings.env} {fault}"
            logging.getLogger(__name__).warning("%s; replacing it", fault)
            self.restarts += 1
            self._await_restart(actor)
            call = actor.collect.remote(iteration, weights)
            if self.ahead:
                self.ahead[1][index] = actor.collect.remote(self.ahead[0], weights)
        raise RuntimeError(f"{fault}, {ATTEMPTS} times in a row")

    def _await_restart(self, actor: Any) -> None:
        deadline = time.monotonic() + max(self.settings.sample_timeout_s, 60)
        while time.monotonic() < deadline:
            try:
                ray.get(actor.ping.remote(), timeout=5)
                return
            except (ray.exceptions.ActorUnavailableError, ray.exceptions.GetTimeoutError):
                time.sleep(0.2)
            except RayActorError:
                return
