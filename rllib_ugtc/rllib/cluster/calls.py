"""The outcomes of calls to actors that may fail or be gone."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayActorError, RayTaskError

# What a call raises when its actor, or that actor's node, is gone.
LOST = (RayActorError, OutOfMemoryError, ray.exceptions.ObjectLostError)
ABANDON_SECONDS = 5


def fetch(call: Any) -> Any:
    """`ray.get`, but an actor's exception arrives as itself, with its traceback as the cause."""
    try:
        return ray.get(call)
    except RayTaskError as error:
        raise error.cause from error
    except ActorDiedError as error:
        if error.actor_init_failed:
            raise error.args[0].cause from error
        raise


def abandon(calls: Iterable[Any]) -> None:
    """Read what became of calls to killed actors. Ray prints any error that nobody has read."""
    for call in calls:
        with suppress(ray.exceptions.RayError):
            ray.get(call, timeout=ABANDON_SECONDS)


def fate(loss: Exception) -> str:
    """What one of `LOST` says of its actor."""
    return "ran out of memory" if isinstance(loss, OutOfMemoryError) else "died"
