"""Finds out by experiment whether copies of an env can live side by side.

A copy plays a few steps alone. Then another plays the same seed and actions, while a third is reset
and stepped in between. If the third changes what the second sees, copies share a world. An env with
noise that no seed fixes never repeats itself, so the verdict is a rank test: every disturbed play
must lie further from the first than every undisturbed one does.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from enum import Enum, auto
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from rllib_ugtc.envs import normalizing
from rllib_ugtc.envs.batches import EnvList
from rllib_ugtc.envs.isolation import Isolation, seed_own_generators, shared_generators_kept
from rllib_ugtc.envs.source import ONE_COPY, EnvSource
from rllib_ugtc.envs.state import layers_of, members_of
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
    """Plays on copies of its own, whose `vector_index` starts at `first`.

    Closing one may end what all copies use, as `pygame.quit()` does. So they stay open until
    `close`, unless they are in the way of others.
    """

    def __init__(self, source: EnvSource, first: int, beside: Sequence[gym.Env] = ()) -> None:
        self.source, self.first, self.beside = source, first, list(beside)
        self.name, self.clock = source.name, 0  # for the watchdog
        self._idle: list[VectorEnv] = []
        self._crowded = False  # whether a copy has found no room
        self._keeping, self._undecided = True, False

    def room(self, *, certain: bool = False) -> Room:
        """Unless `certain`, two rounds are enough for an env that repeats itself exactly."""
        if self.source.known_independent:
            return Room.MANY
        room = self._experiment(certain=certain)
        if self._crowded and self._idle:
            self.close()
            room = self._experiment(certain=certain)
        if room is Room.SHARED:
            self.close()
        return room

    def close(self) -> None:
        while self._idle:
            with suppress(Exception):  # a world that they share may be closed already
                close_batch(self._idle.pop())

    def _experiment(self, *, certain: bool) -> Room:
        self._keeping, first = not self._crowded, None
        disturbed, alone = [], [_SAME]
        try:
            first, drifting = self._alone()
            for done in range(ROUNDS):
                disturbed.append(_distance(first, self._disturbed(more_resets=done)))
                if disturbed == [_SAME]:
                    if drifting and self._replay(forget=True) != self._replay(forget=False):
                        raise normalizing.refusal(self.name, drifting)
                    return Room.MANY
                alone.append(_distance(first, self._alone()[0]))
                if min(disturbed) <= max(alone):
                    self._undecided = True
                    return Room.ONE
                if done and max(alone) == _SAME and not certain:
                    break
        except _NoRoomError:
            self._crowded = True
            return Room.NONE if first is None else Room.ONE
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
        if self._undecided and count > 1:
            logging.getLogger(__name__).warning(
                "%s does not repeat itself from one seed, so it is unknown whether its copies "
                "share their state; draw from self.np_random or, if they do, %s",
                *(self.name, ONE_COPY),
            )
        return room

    def _alone(self) -> tuple[Trace, str | None]:
        """Also names a running statistic that makes the same episode look different next time."""
        with self._copy(self.first, self.beside) as stepper:

            def play() -> Trace:
                return np.array(list(self._play(stepper, seed=1)))

            members = members_of(stepper.envs)
            return normalizing.drifting_statistic(members[0], play) if members else (play(), None)

    def _replay(self, *, forget: bool) -> bytes:
        """A fresh copy's second play, with or without what its statistics took from the first."""
        with self._copy(self.first, self.beside) as stepper:
            env, start = members_of(stepper.envs)[0], []
            named = normalizing.statistics_of(env)
            for layer in layers_of(env):
                for name, value in vars(layer).items():
                    if forget and (id(layer), name) in named:
                        with suppress(Exception):
                            start.append((layer, name, deepcopy(value)))
            list(self._play(stepper, seed=1))
            for layer, name, value in start:
                setattr(layer, name, value)
            return np.array(list(self._play(stepper, seed=1))).tobytes()

    def _disturbed(self, more_resets: int) -> Trace:
        """Rounds differ in their resets, or a shared cycle of starts could keep step with them."""
        with ExitStack() as stack:
            watched = stack.enter_context(self._copy(self.first, self.beside))
            taken = [*self.beside, *members_of(watched.envs)]
            other = stack.enter_context(self._copy(self.first + 1, taken, seed=2))
            trace, noise = [], self._play(other, seed=2)
            for row in self._play(watched, seed=1, tolerant=True):
                trace.append(row)
                with shared_generators_kept(watched.envs):
                    next(noise, None)
            for _ in range(more_resets):
                next(self._play(other, seed=2, tolerant=True), None)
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
    def _copy(self, index: int, beside: Sequence[gym.Env], seed: int = 1) -> Iterator[Stepper]:
        self.clock += 1
        try:
            with Isolation(0):
                stepper = Stepper(self.source, 1, self.source.batch(1, first=index, beside=beside))
        except Exception as error:
            raise _NoRoomError from error
        try:
            seed_own_generators(stepper.envs, seed)
            yield stepper
        finally:
            if self._keeping and _has_own_close(stepper.envs):
                self._idle.append(stepper.envs)
            else:
                with suppress(Exception):
                    close_batch(stepper.envs)


def _has_own_close(envs: VectorEnv) -> bool:
    layers = [layer for env in members_of(envs) or [envs] for layer in layers_of(env)]
    return any(type(layer).close not in (gym.Env.close, gym.Wrapper.close) for layer in layers)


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
    envs, building = None, Isolation(0)
    if first:
        with suppress(Exception), building:
            envs = source.batch(1, first=first)
    if envs is None:  # the env knows only training's indices, or this raises the cause
        with (building := Isolation(0)):
            envs, first = source.batch(1), 0
    if wanted == 1:
        return envs
    # That copy stays open, as some simulators can be started only once in a process.
    survey = Survey(source, first + 1, members_of(envs))
    with ExitStack() as exits:
        exits.callback(close_batch, envs)
        exits.callback(survey.close)
        room = survey.room()
        exits.pop_all()
    if type(envs) is EnvList and room is not Room.SHARED:
        if room is Room.MANY:
            with suppress(Exception), building:  # licences or ports may run out
                more = EnvList([*envs.envs, *source.several(wanted - 1, first=first + 1)])
                envs.closed, envs = True, more  # or its finaliser would close that copy
        envs.exits.callback(survey.close)
        return envs
    survey.close()
    if room in (Room.ONE, Room.NONE):
        return envs
    with suppress(Exception):
        close_batch(envs)
    return build_within(room, wanted, partial(source.batch, first=first)) or source.batch(1)


def _distance(first: Trace, second: Trace) -> tuple[int, int, float]:
    """In what matters most first: the steps played, the episodes' ends, and all the numbers."""
    both = min(len(first), len(second))
    gaps: Any = np.zeros((1, 3))  # untyped, as mypy takes minutes over NumPy's overloads here
    if both:
        differences: Any = np.subtract(first[:both], second[:both])
        gaps = abs(differences)
    return abs(len(first) - len(second)), int(gaps[:, -2:].sum()), float(gaps.sum())
