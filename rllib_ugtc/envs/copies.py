"""Finds out by experiment whether copies of an env can live side by side.

A copy plays a few steps alone. Then another plays the same seed and actions, while a third is reset
and stepped in between. If the third changes what the second sees, copies share a world. An env with
noise that no seed fixes never repeats itself, so the verdict is a rank test: every disturbed play
must lie further from the first than every undisturbed one does.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum, auto
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from rllib_ugtc.envs import normalizing
from rllib_ugtc.envs.isolation import Isolation, shared_generators_kept
from rllib_ugtc.envs.source import ONE_COPY, EnvSource
from rllib_ugtc.envs.state import members_of
from rllib_ugtc.envs.stepper import Stepper, close_batch
from rllib_ugtc.errors import InputError

STEPS = 16
ROUNDS = 9  # noise alone passes the rank test with a chance of 1 in C(18, 9) = 48,620
_SAME = 0, 0, 0.0

type Trace = np.ndarray  # a row a step: observations, the reward, the flags; short after an error


class Room(Enum):
    """For how many more copies there is room, beside those that are open."""

    MANY = auto()
    ONE = auto()  # a second cannot be built, or the env is too random to tell that it does no harm
    NONE = auto()
    SHARED = auto()  # more can be built, but they are all one world


class _NoRoomError(Exception):
    """A copy could not be built or started."""


class Survey:
    """Plays on copies of its own, whose `vector_index` starts at `first`, and closes them."""

    def __init__(self, source: EnvSource, first: int, beside: Sequence[gym.Env] = ()) -> None:
        self.source, self.first, self.beside = source, first, list(beside)
        self.name, self.clock = source.name, 0  # for the watchdog

    def room(self, *, certain: bool = False) -> Room:
        """Unless `certain`, one round is enough for an env that repeats itself exactly."""
        if self.source.known_independent:
            return Room.MANY
        try:
            first, drifting = self._alone()
        except _NoRoomError:
            return Room.NONE
        disturbed, alone = [], [_SAME]
        try:
            for _ in range(ROUNDS):
                disturbed.append(_distance(first, self._disturbed()))
                if disturbed == [_SAME]:
                    if drifting:
                        raise normalizing.refusal(self.name, drifting)
                    return Room.MANY
                alone.append(_distance(first, self._alone()[0]))
                if min(disturbed) <= max(alone):
                    return Room.ONE
                if max(alone) == _SAME and not certain:
                    break
        except _NoRoomError:
            return Room.ONE
        return Room.SHARED

    def room_beside(self, count: int) -> Room:
        """Likewise, but refuses a shared world for `count` copies that are stepped together."""
        room = self.room(certain=count > 1)
        if room is Room.SHARED and count > 1:
            raise InputError(
                f"copies of {self.name} share their state: stepping one changes what another "
                f"sees, and num_envs_per_env_runner={count} makes several; keep the state in the "
                f"instance, or {ONE_COPY}"
            )
        return room

    def _alone(self) -> tuple[Trace, str | None]:
        """Also names a running statistic that makes the same episode look different next time."""
        with self._copy(self.first, self.beside) as stepper:

            def play() -> Trace:
                return np.array(list(self._play(stepper, seed=1)))

            members = members_of(stepper.envs)
            return normalizing.drifting_statistic(members[0], play) if members else (play(), None)

    def _disturbed(self) -> Trace:
        with ExitStack() as stack:
            watched = stack.enter_context(self._copy(self.first, self.beside))
            taken = [*self.beside, *members_of(watched.envs)]
            other = stack.enter_context(self._copy(self.first + 1, taken))
            trace, noise = [], self._play(other, seed=2)
            for row in self._play(watched, seed=1, tolerant=True):
                trace.append(row)
                with shared_generators_kept(watched.envs):
                    next(noise, None)
        return np.array(trace)

    def _play(self, stepper: Stepper, seed: int, *, tolerant: bool = False) -> Iterator[np.ndarray]:
        """Random actions. Each copy has global generators of its own, as sharing those is fine."""
        isolation, codec = Isolation(seed, stepper.envs), stepper.action_codec
        dice = np.random.default_rng(seed)
        try:
            with isolation:
                stepper.reset([seed])
        except Exception as error:
            if tolerant:
                return
            raise _NoRoomError from error
        yield np.r_[stepper.observations[0], 0, 0, 0]
        for _ in range(STEPS):
            drawn = (
                dice.integers(codec.choices) if codec.choices else dice.uniform(-1, 1, codec.size)
            )
            self.clock += 1
            try:
                with isolation:
                    step = stepper.step(drawn[None].astype(np.float32))
            except Exception:  # training will meet it too, and report it
                return
            yield np.r_[step.reached[0], step.rewards[0], step.terminated[0], step.truncated[0]]

    @contextmanager
    def _copy(self, index: int, beside: Sequence[gym.Env]) -> Iterator[Stepper]:
        self.clock += 1
        try:
            with Isolation(0):
                stepper = Stepper(self.source, 1, self.source.batch(1, first=index, beside=beside))
        except Exception as error:
            raise _NoRoomError from error
        try:
            yield stepper
        finally:
            with suppress(Exception):  # a world that they share may be closed already
                close_batch(stepper.envs)


def build_within[Built](room: Room, wanted: int, build: Callable[[int], Built]) -> Built | None:
    """Call `build` for `wanted` copies, or else for one. None, if there is room for neither."""
    counts = {Room.MANY: sorted({wanted, 1}, reverse=True), Room.NONE: []}.get(room, [1])
    for count in counts:
        with suppress(Exception), Isolation(0):  # licences or ports may run out
            return build(count)
    return None


def open_copies(source: EnvSource, wanted: int, first: int = 0) -> VectorEnv:
    """`wanted` copies if they can live side by side, and else one, in a process that has none."""
    if source.known_independent:
        with Isolation(0):
            return source.batch(wanted, first=first)
    envs = build_within(Room.ONE, 1, partial(source.batch, first=first)) if first else None
    if envs is None:  # the env knows only training's indices, or this raises the cause
        with Isolation(0):
            envs, first = source.batch(1), 0
    try:  # that copy stays open, as some simulators can be started only once in a process
        room = Survey(source, first + 1, members_of(envs)).room() if wanted > 1 else Room.NONE
    except BaseException:
        close_batch(envs)
        raise
    if room in (Room.ONE, Room.NONE):
        return envs
    with suppress(Exception):
        close_batch(envs)
    return build_within(room, wanted, partial(source.batch, first=first)) or source.batch(1)


def _distance(first: Trace, second: Trace) -> tuple[int, int, float]:
    """In what matters most first: the steps played, the episodes' ends, and all the numbers."""
    both = min(len(first), len(second))
    gaps = np.abs(first[:both] - second[:both]) if both else np.zeros((1, 3))
    return abs(len(first) - len(second)), int(gaps[:, -2:].sum()), float(gaps.sum())
