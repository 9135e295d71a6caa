"""Between an env's observations and actions and the flat vectors that networks use.

Both codecs are built from a description in plain JSON, so a checkpoint needs no pickle for them.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rllib_ugtc.errors import InputError

Description = dict[str, Any]

MAX_FEATURES = 100_000


def describe(space: spaces.Space) -> Description:
    match space:
        case spaces.Box():
            bounds = {"low": space.low.ravel().tolist(), "high": space.high.ravel().tolist()}
            return {"kind": "Box", "shape": space.shape, "dtype": space.dtype.name, **bounds}
        case spaces.MultiBinary():
            return {"kind": "MultiBinary", "shape": space.shape, "dtype": "int8"}
        case spaces.Discrete() | spaces.MultiDiscrete():
            counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
            return {
                "kind": "Discrete",
                "shape": space.shape,
                "dtype": np.dtype(space.dtype).name,
                "counts": np.ravel(counts).tolist(),
                "start": np.ravel(space.start).tolist(),
            }
        case spaces.Dict() | spaces.Tuple():
            parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
            return {"kind": type(space).__name__, "parts": [[k, describe(s)] for k, s in parts]}
    raise InputError(
        f"{type(space).__name__} spaces are not supported; wrap the env so that it uses Box, "
        "Discrete, MultiDiscrete, MultiBinary, Dict or Tuple"
    )


class Leaf:
    """One array within an observation. Discrete ones become one-hot vectors."""

    def __init__(self, path: tuple[Any, ...], description: Description) -> None:
        self.path, self.shape = path, tuple(description["shape"])
        self.continuous = description["kind"] == "Box"
        self.size = math.prod(self.shape)
        if (
            self.continuous
            and len(self.shape) >= 2
            and self.size >= 1024
            and (len(self.shape) >= 3 or description["dtype"] == "uint8")
        ):
            raise InputError(
                f"an observation of shape {self.shape} is an image, and image policies are not "
                "supported; give the env's state, or flatten the observation in a wrapper"
            )
        self.counts = np.array(description["counts"]) if "counts" in description else None
        if self.counts is not None:
            self.size, self.start = int(self.counts.sum()), np.array(description["start"])
            self.offsets = np.cumsum(self.counts) - self.counts

    def pick(self, observations: Any) -> Any:
        for key in self.path:
            observations = observations[key]
        return observations

    def encode(self, batch: Any) -> np.ndarray:
        batch = np.asarray(batch)
        if batch.shape[1:] != self.shape or not batch.ndim:
            where = "".join(f"[{key!r}]" for key in self.path)
            raise InputError(
                f"observation{where} has shape {batch.shape[1:]}, but its space has {self.shape}"
            )
        flat = batch.reshape(len(batch), -1)
        if self.counts is None:
            return flat.astype(np.float32)
        indices = flat.astype(np.int64) - self.start
        if ((indices < 0) | (indices >= self.counts)).any():
            raise InputError(f"a discrete observation lies outside its space: {batch.tolist()}")
        hot = np.zeros((len(batch), self.size), np.float32)
        hot[np.arange(len(batch))[:, None], indices + self.offsets] = 1
        return hot


def _leaves(description: Description, path: tuple[Any, ...] = ()) -> Iterator[Leaf]:
    if "parts" in description:
        for key, part in description["parts"]:
            yield from _leaves(part, (*path, key))
    else:
        yield Leaf(path, description)


class ObservationCodec:
    def __init__(self, description: Description) -> None:
        self.description = description
        self.leaves = list(_leaves(description))
        self.size = sum(leaf.size for leaf in self.leaves)
        if not 0 < self.size <= MAX_FEATURES:
            raise InputError(
                f"observations have {self.size:,} features, counting discrete ones one-hot; "
                f"the limit is 1 to {MAX_FEATURES:,}"
            )
        self.continuous = tuple(leaf.continuous for leaf in self.leaves for _ in range(leaf.size))

    def encode(self, batch: Any) -> np.ndarray:
        """float32 [N, features], from a list of observations or from a vector env's batch."""
        if isinstance(batch, list):
            return self._join([[leaf.pick(one) for one in batch] for leaf in self.leaves])
        return self._join([leaf.pick(batch) for leaf in self.leaves])

    def is_single(self, observation: Any) -> bool:
        """Whether this is one observation rather than a vector env's batch of them."""
        first = self.leaves[0]
        return np.ndim(first.pick(observation)) <= len(first.shape)

    def _join(self, columns: Sequence[Any]) -> np.ndarray:
        parts = [leaf.encode(column) for leaf, column in zip(self.leaves, columns, strict=True)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


class ActionCodec:
    """The policy picks indices from 0, or numbers for which ±1 are the bounds of the Box."""

    def __init__(self, description: Description) -> None:
        self.description = description
        kind = description["kind"]
        if "parts" in description or (kind == "Box" and "float" not in description["dtype"]):
            name = "integer Box" if kind == "Box" else kind
            raise InputError(
                f"{name} actions are not supported; wrap the env so that it takes Discrete, "
                "MultiDiscrete, MultiBinary or floating-point Box actions"
            )
        self.shape, self.dtype = tuple(description["shape"]), np.dtype(description["dtype"])
        self.size = math.prod(self.shape)
        self.choices: tuple[int, ...] = ()
        if kind == "Box":
            self.low, self.high = (
                np.array(description[end], self.dtype) for end in ("low", "high")
            )
            # Some envs write "unbounded" as the largest float.
            below, above = np.abs(self.low) < 1e30, np.abs(self.high) < 1e30
            self.bounded = bool((below & above).all())
            low = np.where(below, self.low, np.where(above, self.high - 2, -1))
            high = np.where(above, self.high, low + 2)
            self.middle, self.radius = (high + low) / 2, (high - low) / 2
        else:
            self.choices = tuple(description.get("counts", [2] * self.size))
            self.start = np.array(description.get("start", 0))

    def encode(self, actions: np.ndarray) -> np.ndarray:
        """The inverse of `decode`, for a Box."""
        centred = actions.reshape(-1, self.size) - self.middle
        return (centred / np.where(self.radius > 0, self.radius, 1)).astype(np.float32)

    def decode(self, actions: np.ndarray) -> np.ndarray:
        """The env's actions [N, *shape], from the policy's [N, dimensions]."""
        if self.choices:
            actions = actions + self.start
        else:
            actions = np.minimum(
                np.maximum(actions * self.radius + self.middle, self.low), self.high
            )
        return actions.astype(self.dtype, order="C", copy=False).reshape(len(actions), *self.shape)
