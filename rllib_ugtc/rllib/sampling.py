"""Gathers one rollout from each remote runner, replacing those that die or hang."""

import logging
import time
from collections.abc import Iterable
from typing import Any

import ray
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env.env_runner_group import EnvRunnerGroup

from rllib_ugtc.envs.source import EnvSource
from rllib_ugtc.rllib import instance
from rllib_ugtc.rllib.cluster.calls import LOST, abandon, fate, fetch
from rllib_ugtc.rllib.cluster.session import RaySession
from rllib_ugtc.rllib.runner import SampleResult
from rllib_ugtc.runs.checkpoint import Arrays
from rllib_ugtc.sampling.evaluation import Score
from rllib_ugtc.settings.schema import Settings

ATTEMPTS = 3
CLOSING_SECONDS = 5


class RemoteSampling:
    """Calls the actors directly: `foreach_env_runner` would swallow an env's own exception.

    The constructor does not wait for the runners, so that learners can start meanwhile.
    """

    def __init__(self, source: EnvSource, config: AlgorithmConfig, session: RaySession) -> None:
        self.source, self.session = source, session
        self.settings: Settings = config.settings
        self.config = config.copy(copy_frozen=False)
        self.config.validate_env_runners_after_construction = False
        self.config.restart_failed_env_runners = False  # Ray's restart cannot be waited for
        with instance.no_config_upload():
            self.group = EnvRunnerGroup(
                env_creator=source,
                config=self.config,
                local_env_runner=False,
                pg_offset=session.first_bundle - 1,
            )
        self.actors: dict[int, Any] = self.group._worker_manager.actors()  # numbered from 1
        self.restarts = 0
        self._ahead: dict[int, Any] = {}  # calls for the rollouts of the next iteration
        self._unread: dict[Any, int] = {}  # calls for this one's, each with its runner
        self._next = 0

    def await_start(self) -> None:
        for ping in self._started(self.actors):
            fetch(ping)

    def collect(self, iteration: int, weights: Arrays) -> list[SampleResult]:
        shared = ray.put(weights)
        calls = self._ahead if self._next == iteration else {}
        self._ahead, self._next = {}, iteration + 1
        samples: dict[int, SampleResult] = {}
        for attempt in range(1, ATTEMPTS + 1):
            missing = [index for index in self.actors if index not in samples]
            calls = calls or self._request(missing, iteration, shared)
            if self.settings.overlap_sampling:
                # Queued before the wait, so that no runner idles between its two rollouts.
                self._ahead |= self._request(missing, self._next, shared)
            faults = self._gather(calls, samples)
            if not faults:
                break
            if attempt == ATTEMPTS:
                raise RuntimeError(f"{'; '.join(faults.values())}, {ATTEMPTS} times in a row")
            self._replace(faults)
            calls = {}
        return [samples[index] for index in self.actors]

    def evaluate(self, weights: Arrays, **options: Any) -> Score:
        """On the first runner's envs. One that dies is replaced, as in sampling."""
        for attempt in range(1, ATTEMPTS + 1):
            try:
                return fetch(self.actors[1].evaluate.remote(weights, **options))
            except LOST as error:
                fault = f"runner 1 of {self.settings.env} {fate(error)}"
                if attempt == ATTEMPTS:
                    raise RuntimeError(f"{fault}, {ATTEMPTS} times in a row") from None
                self._replace({1: fault})
                self._ahead = {}
        raise AssertionError

    def set_envs(self, state: Arrays) -> None:
        self._ahead = {}
        for actor in self.actors.values():
            actor.set_envs.remote(state)

    def stop(self) -> None:
        """Let the runners close their envs, but do not wait long for one that hangs."""
        if self.session.alive:
            calls = [actor.stop.remote() for actor in self.actors.values()]
            ray.wait(calls, num_returns=len(calls), timeout=CLOSING_SECONDS)
            for actor in self.actors.values():
                ray.kill(actor)
            abandon([*self._unread, *self._ahead.values()])

    def _request(self, indices: list[int], iteration: int, weights: Any) -> dict[int, Any]:
        return {index: self.actors[index].collect.remote(iteration, weights) for index in indices}

    def _gather(self, calls: dict[int, Any], samples: dict[int, SampleResult]) -> dict[int, str]:
        """Add what arrives in time to `samples`, and say what became of the other runners."""
        timeout = self.settings.sample_timeout_s
        deadline = time.monotonic() + timeout
        self._unread = waiting = {call: index for index, call in calls.items()}
        faults = {}
        while waiting:
            ready, _ = ray.wait(list(waiting), timeout=max(deadline - time.monotonic(), 0))
            if not ready:
                break
            index = waiting.pop(ready[0])
            try:
                samples[index] = fetch(ready[0])
            except LOST as error:
                faults[index] = fate(error)
        hung = f"gave no rollout within sample_timeout_s={timeout:g}"
        faults |= dict.fromkeys(waiting.values(), hung)
        return {i: f"runner {i} of {self.settings.env} {fault}" for i, fault in faults.items()}

    def _replace(self, faults: dict[int, str]) -> None:
        for index, fault in faults.items():
            logging.getLogger(__name__).warning("%s; replacing it", fault)
            ray.kill(self.actors[index])
            self.actors[index] = self.group._make_worker(
                env_creator=self.source,
                validate_env=None,
                worker_index=index,
                num_workers=len(self.actors),
                recreated_worker=True,
                config=self.config,
            )
            self.group._worker_manager.set_actor_state(index, healthy=True)
            self.restarts += 1
        self._started(faults)  # so that the time to start does not count as a hang

    def _started(self, indices: Iterable[int]) -> list[Any]:
        pings = [self.actors[index].ping.remote() for index in indices]
        self.session.await_start(pings, f"the runners of {self.settings.env}", self.settings)
        return pings
