"""Between an env's observations and actions and the flat vectors that networks use.

Both codecs are built from a description in plain JSON, so a checkpoint needs no pickle for them.
"""

import math
import reprlib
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


def check_same_layout(
    saved: Description, here: Description, what: str, *, any_order: bool = False
) -> None:
    """Refuse a space in which a saved policy's inputs or outputs would mean something else."""
    there, now = list(_layout(saved)), list(_layout(here))
    if there == now or (any_order and sorted(there) == sorted(now)):
        return
    reordered = sorted(there) == sorted(now)
    mend = "put the keys in that order" if reordered else "use the env that it was trained on"
    raise InputError(
        f"the checkpoint does not fit: its {what} is {', '.join(there)}, and here it is "
        f"{', '.join(now)}; {mend}"
    )


def _layout(description: Description, path: str = "") -> Iterator[str]:
    """Each array of a space in words, without its bounds."""
    for key, part in description.get("parts", ()):
        yield from _layout(part, f"{path}[{key!r}]")
    if "parts" not in description:
        counts, start = description.get("counts"), description.get("start", ())
        form = f"{description['kind']}{counts or tuple(description['shape'])}"
        yield f"{path} {form}{f' from {start}' if any(start) else ''}".strip()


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

    @property
    def name(self) -> str:
        return "observation" + "".join(f"[{key!r}]" for key in self.path)

    def pick(self, observations: Any) -> Any:
        try:
            for key in self.path:
                observations = observations[key]
        except LookupError, TypeError:
            raise InputError(f"{self.name} is missing, but its space has it") from None
        return observations

    def encode(self, batch: Any, dtype: type) -> np.ndarray:
        try:
            array = np.asarray(batch)
            regular = array.shape[1:] == self.shape and array.ndim and array.dtype.kind in "biuf"
        except ValueError, TypeError, RuntimeError:
            regular = False
        batch = array if regular else np.array([self._conformed(one) for one in batch])
        flat = batch.reshape(len(batch), -1)
        if self.counts is None:
            return flat.astype(dtype)
        if flat.dtype.kind == "f" and (flat != np.rint(flat)).any():
            raise InputError(f"{self.name} is discrete, but holds fractions: {batch.tolist()}")
        indices = flat.astype(np.int64) - self.start
        if ((indices < 0) | (indices >= self.counts)).any():
            raise InputError(f"a discrete observation lies outside its space: {batch.tolist()}")
        hot = np.zeros((len(batch), self.size), dtype)
        hot[np.arange(len(batch))[:, None], indices + self.offsets] = 1
        return hot

    def _conformed(self, one: Any) -> np.ndarray:
        """One number may come bare or in an array, whichever its space declares."""
        try:
            if one is None or isinstance(one, str):
                raise TypeError
            array = np.asarray(one.tolist() if hasattr(one, "tolist") else one, np.float64)
        except ValueError, TypeError:
            raise InputError(
                f"{self.name} is {reprlib.repr(one)}, but its space has numbers of shape "
                f"{self.shape}"
            ) from None
        if array.shape != self.shape and not array.size == math.prod(self.shape) == 1:
            raise InputError(f"{self.name} has shape {array.shape}, but its space has {self.shape}")
        return array.reshape(self.shape)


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
        # In float32, a feature far from 0 would lose its changes before it is standardised.
        self.dtype: type = np.float64 if any(self.continuous) else np.float32

    def encode(self, batch: Any) -> np.ndarray:
        """[N, features], from a list of observations or from a vector env's batch."""
        if isinstance(batch, list):
            return self._join([[leaf.pick(one) for one in batch] for leaf in self.leaves])
        return self._join([leaf.pick(batch) for leaf in self.leaves])

    def is_single(self, observation: Any) -> bool:
        """Whether this is one observation rather than a vector env's batch of them."""
        first = self.leaves[0]
        return np.ndim(first.pick(observation)) <= len(first.shape)

    def _join(self, columns: Sequence[Any]) -> np.ndarray:
        parts = [
            leaf.encode(part, self.dtype) for leaf, part in zip(self.leaves, columns, strict=True)
        ]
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
            below, above = (np.abs(end, dtype=float) < 1e30 for end in (self.low, self.high))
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
