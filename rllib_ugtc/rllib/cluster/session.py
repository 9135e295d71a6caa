"""How an Algorithm shares the Ray instance, and gets its actors started there."""

import math
import time
from collections.abc import Mapping
from typing import Any, ClassVar

import ray

from rllib_ugtc.rllib.cluster.resources import Bundles, shortage
from rllib_ugtc.rllib.instance import connect, shut_down
from rllib_ugtc.settings.schema import Settings

LEAST_PATIENCE = 120.0


class RaySession:
    """One Algorithm's hold on the instance. The last to let go of a private one shuts it down."""

    _held: ClassVar[list[RaySession]] = []

    def __init__(self, own: Mapping[str, float], actors: Bundles) -> None:
        self.actors = actors
        self.first_bundle = int(any(own.values()))  # Tune leaves out an empty one for the trial
        others = [session for session in self._held if session.alive]
        wanted = [bundle for session in [*others, self] for bundle in session.actors]
        started = connect(wanted, cpus=math.inf)  # room for Algorithms yet to come
        self._owner: bool = started or any(session._owner for session in others)
        self._identity = _identity()
        self._held.append(self)

    @property
    def alive(self) -> bool:
        """False once the instance has been shut down, even if another has been started since."""
        return _identity() == self._identity

    def close(self) -> None:
        self._held.remove(self)
        if self._owner and self.alive and not any(session.alive for session in self._held):
            shut_down()

    def actor_options(self, index: int) -> dict[str, Any]:
        """Ray's options for the actor of that bundle; in a Tune trial, its place as well."""
        resources = dict(self.actors[index])
        placed = ray.util.get_current_placement_group() is not None
        return {
            "num_cpus": resources.pop("CPU", 0),
            "num_gpus": resources.pop("GPU", 0),
            "resources": resources,
            "placement_group_bundle_index": self.first_bundle + index if placed else -1,
        }

    def await_start(self, calls: list[Any], who: str, settings: Settings) -> None:
        """Wait for new actors to answer or to die. Ray would wait for ever for a lost node."""
        deadline = time.monotonic() + patience(settings)
        while calls := ray.wait(calls, num_returns=len(calls), timeout=2)[1]:
            if lack := shortage(self.actors):
                raise RuntimeError(f"{who} cannot start, because a node was lost: {lack}")
            if time.monotonic() > deadline:
                raise RuntimeError(
                    f"{who} did not start within {patience(settings):g} s: the cluster is busy or "
                    "still growing, or a constructor hangs; to wait longer, raise sample_timeout_s"
                )


def patience(settings: Settings) -> float:
    """Seconds that an actor may take to start, or a learner may wait for the others."""
    return max(settings.sample_timeout_s, LEAST_PATIENCE)


def _identity() -> str | None:
    return ray.get_runtime_context().get_worker_id() if ray.is_initialized() else None
