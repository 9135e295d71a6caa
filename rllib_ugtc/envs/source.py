"""From an env's name to a batch of it, on the fastest path that it has.

Every copy of an env is built here.
"""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator, parse_env_id
from gymnasium.vector import AutoresetMode, VectorEnv

from rllib_ugtc.envs import normalizing
from rllib_ugtc.envs.batches import CartPoles, EnvList, close_each
from rllib_ugtc.envs.bullet.split import SplitBatch
from rllib_ugtc.envs.bullet.tasks import BULLET_TASKS, make_bullet
from rllib_ugtc.envs.lockstep import LOCKSTEP
from rllib_ugtc.envs.naming import WrapperCall, check_saved_whole, find_wrappers, module_of
from rllib_ugtc.envs.quiet import quiet
from rllib_ugtc.errors import InputError, unknown
from rllib_ugtc.settings.reading import number
from rllib_ugtc.settings.schema import Settings

_CARTPOLE = "gymnasium.envs.classic_control.cartpole:CartPoleVectorEnv"
_CONFIG_NAMES = ("config", "env_config", "cfg", "env_cfg", "context", "env_context", "ctx", "_")
_OWN_ENVS = "For an env of your own, give `module:Id`, `module:Class` or `module:function`."
_KNOWN_PACKAGES = ("gymnasium.", "pybullet_envs_gymnasium.", "rllib_ugtc.")
ONE_COPY = "set num_envs_per_env_runner=1, and num_env_runners for more copies in other processes"


class EnvConfig(dict[str, Any]):
    """What an env class or creator is called with: `env_config`, with RLlib's indices."""

    worker_index = vector_index = num_workers = 0


@dataclass
class EnvSource:
    """All it takes to build an env in another process, where it may not be registered."""

    name: str
    maker: EnvSpec | Callable[..., gym.Env]
    config: dict[str, Any] = field(default_factory=dict)
    num_workers: int = 0
    wrappers: tuple[WrapperCall, ...] = ()
    vectorize: bool = True  # whether a batch may be anything but single envs

    def __post_init__(self) -> None:
        # Gymnasium's own key. All others reach the env as they were typed.
        if isinstance(self.maker, EnvSpec) and self.config.get("max_episode_steps") is not None:
            limit = number(str(typed := self.config["max_episode_steps"]))
            if not (isinstance(limit, int) and (limit > 0 or limit == -1)):
                raise InputError(
                    f"max_episode_steps={typed!r} in env_config must be a count of steps, or -1 "
                    "for no limit"
                )
            self.config = self.config | {"max_episode_steps": limit}

    @staticmethod
    def of(settings: Settings) -> EnvSource:
        source = EnvSource.find(settings.env, settings.env_config)
        wrappers = find_wrappers(settings.wrappers)
        return replace(source, wrappers=wrappers, num_workers=settings.num_env_runners)

    @staticmethod
    def find(name: str, config: dict[str, Any]) -> EnvSource:
        """Look up a Gymnasium id, `module:Id`, `module:Class` or `module:function`.

        A name that was read from a run must first pass `runs.trust.check_saved`.
        """
        check_saved_whole("env_config", "env_config", config)
        module, _, key = name.rpartition(":")
        if module:
            maker: Any = getattr(module_of(name, "env"), key, None)
            if key not in gym.registry and callable(maker):
                if isinstance(maker, type) and not issubclass(maker, gym.Env):
                    raise InputError(f"env '{name}' is no subclass of gymnasium.Env")
                return EnvSource(name, maker, config)
        if key not in gym.registry:
            with quiet():
                importlib.import_module("pybullet_envs_gymnasium")
        if key not in gym.registry:
            versions = [known for known in gym.registry if parse_env_id(known)[:2] == (None, key)]
            raise unknown("env", key, versions[-1:] or gym.registry, _OWN_ENVS)
        return EnvSource(name, gym.registry[key], config)

    @property
    def time_limit(self) -> int | None:
        declared = self.maker.max_episode_steps if isinstance(self.maker, EnvSpec) else None
        limit = self.config.get("max_episode_steps") or declared
        # -1 is Gymnasium's "no limit", and a class may mean anything by an argument of that name.
        return limit if type(limit) is int and limit > 0 else None

    @property
    def uses_pybullet(self) -> bool:
        return "pybullet" in str(getattr(self.maker, "entry_point", ""))

    @property
    def known_independent(self) -> bool:
        """Whether all its code is from packages whose envs share no state."""
        entry = getattr(self.maker, "entry_point", self.maker)
        more = [spec.entry_point for spec in getattr(self.maker, "additional_wrappers", ())]
        parts = entry, *more, *(kind for kind, _ in self.wrappers)
        homes = (
            part if isinstance(part, str) else getattr(part, "__module__", "") for part in parts
        )
        return all(home.startswith(_KNOWN_PACKAGES) for home in homes)

    def batch(
        self,
        count: int,
        worker: int = 0,
        cores: int = 1,
        first: int = 0,
        beside: Sequence[gym.Env] = (),
    ) -> VectorEnv:
        """`count` copies, whose `vector_index` starts at `first`. None may be one of `beside`."""
        with self._needs_named():
            take_grad_mode = _grad_mode_taker()
            vectorized = self._vectorized(count, cores) if self.vectorize else None
            if vectorized:
                take_grad_mode(vectorized)
            return vectorized or EnvList(self.several(count, worker, first, beside))

    def several(
        self, count: int, worker: int = 0, first: int = 0, beside: Sequence[gym.Env] = ()
    ) -> list[gym.Env]:
        """All the copies or, having closed the others again, the error of the one that failed."""
        envs: list[gym.Env] = []
        taken = {id(env.unwrapped) for env in beside}
        try:
            for index in range(first, first + count):
                env = self.one(worker, index)
                if id(env.unwrapped) in taken:
                    raise InputError(
                        f"{self.name} gives the same env each time it is called, and copies must "
                        "be separate; build a new env inside it, as in lambda _: gym.make(...)"
                    )
                taken.add(id(env.unwrapped))
                envs.append(env)
        except BaseException as error:
            with suppress(Exception):
                close_each(envs)
            if len(envs) == 1 and isinstance(error, Exception) and type(error) is not InputError:
                raise InputError(
                    f"{self.name} cannot be built a second time ({error!r}); if it allows only "
                    "one copy, set num_envs_per_env_runner=1"
                ) from error
            if len(envs) > 1:
                error.add_note(f"{len(envs)} of num_envs_per_env_runner={count} copies were built")
            raise
        return envs

    @contextmanager
    def _needs_named(self) -> Iterator[None]:
        try:
            yield
        except (gym.error.DependencyNotInstalled, ImportError) as error:
            family = self.name.rpartition("-v")[0] + "-v"
            others = [known for known in gym.registry if known.startswith(family)]
            newer = (
                f" A newer version is {others[-1]}." if others[-1:] not in ([], [self.name]) else ""
            )
            raise InputError(
                f"{self.name} needs a package that is missing: {error}{newer}"
            ) from None

    def one(self, worker: int = 0, index: int = 0, **extra: Any) -> gym.Env:
        take_grad_mode = _grad_mode_taker()
        with self._needs_named():
            env = self._unwrapped(worker, index, extra)
        try:
            self._check_interface(env)
            for kind, arguments in self.wrappers:
                env = self._wrapped(env, kind, arguments)
            normalizing.admit(env, self.name)
            take_grad_mode(env)
        except BaseException:
            with suppress(Exception):
                env.close()
            raise
        return env

    def _unwrapped(self, worker: int, index: int, extra: dict[str, Any]) -> gym.Env:
        if isinstance(self.maker, EnvSpec):
            self._check_config(self.maker.entry_point, "max_episode_steps")
            with quiet() if self.uses_pybullet else nullcontext():
                return gym.make(self.maker, disable_env_checker=True, **self.config | extra)
        if not self._takes_whole_config(self.maker):
            self._check_config(self.maker)
            return self.maker(**self.config | extra)
        config = EnvConfig(self.config | extra)
        config.worker_index, config.vector_index = worker, index
        config.num_workers = self.num_workers
        return self.maker(config)

    def _takes_whole_config(self, maker: Callable[..., Any]) -> bool:
        """RLlib's convention. Gymnasium's is to take keywords."""
        parameters = list(inspect.signature(maker).parameters.values())
        if not parameters or (first := parameters[0]).kind >= first.KEYWORD_ONLY:
            return False
        if first.name in _CONFIG_NAMES and first.name not in self.config:
            return True
        if isinstance(maker, type):
            return False
        if first.default is first.empty:
            named = [p for p in parameters[1:] if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
            return all(p.default is not p.empty for p in named)
        # As in `def make(options=None)`, where the entries can be meant for nothing else.
        lone = len(parameters) == 1 and isinstance(first.default, dict | None)
        return lone and bool(self.config) and first.name not in self.config

    def _check_interface(self, env: Any) -> None:
        if hasattr(env, "possible_agents") or not isinstance(env, gym.Env):
            raise InputError(
                f"{self.name} is a {type(env).__name__}, not a single-agent gymnasium.Env; "
                "multi-agent and vector envs are not supported here"
            )
        for name in ("observation_space", "action_space"):
            if not hasattr(env, name):
                raise InputError(f"{self.name} has no {name}; set it in __init__")
        parameters = inspect.signature(env.unwrapped.reset).parameters.values()
        names = {p.name for p in parameters}
        needed = {"seed", "options"} if self.wrappers or env is not env.unwrapped else {"seed"}
        if not (needed <= names or any(p.kind == p.VAR_KEYWORD for p in parameters)):
            raise InputError(
                "an env's reset must take (*, seed=None, options=None), as in Gymnasium"
            )

    def _wrapped(self, env: gym.Env, kind: type[gym.Wrapper], arguments: dict[str, Any]) -> gym.Env:
        try:
            return kind(env, **arguments)
        except (AssertionError, TypeError, ValueError) as error:  # as Gymnasium's refuse
            raise InputError(
                f"the wrapper {kind.__name__} with {arguments} does not fit {self.name}: {error!r}"
            ) from error

    def _vectorized(self, count: int, cores: int) -> VectorEnv | None:
        spec = self.maker
        if not isinstance(spec, EnvSpec) or spec.additional_wrappers or self.wrappers:
            return None
        if spec.id in BULLET_TASKS and not self.config:
            if (processes := min(cores, count // BULLET_TASKS[spec.id])) > 1:
                return SplitBatch(spec.id, count, processes)
            return make_bullet(spec.id, count)
        kind = LOCKSTEP.get(str(spec.entry_point))
        if kind and not (self.config or spec.kwargs) and count >= kind.fewest:
            return kind(self.several(count), self.time_limit or sys.maxsize)
        entry: Any = spec.vector_entry_point
        if entry == _CARTPOLE:
            entry = CartPoles if count >= CartPoles.fewest else None
        if entry is None:
            return None
        entry = load_env_creator(entry) if isinstance(entry, str) else entry
        mode = {}
        if "autoreset_mode" in inspect.signature(entry).parameters:
            mode = {"autoreset_mode": AutoresetMode.DISABLED}
        elif getattr(entry, "metadata", {}).get("autoreset_mode") != AutoresetMode.DISABLED:
            return None
        self._check_config(spec.entry_point, "max_episode_steps")
        limit = {"max_episode_steps": self.time_limit or sys.maxsize}
        try:
            return entry(num_envs=count, **spec.kwargs | mode | self.config | limit)
        except (TypeError, ValueError, AssertionError) as error:  # it takes other arguments
            if spec.entry_point is not None:
                return None
            raise InputError(
                f"{self.name} has only a vector_entry_point, which refuses its arguments "
                f"({error}); register an entry_point too"
            ) from error

    def _check_config(self, entry: Any, *also: str) -> None:
        if entry is None:
            return
        with quiet():
            creator = load_env_creator(entry) if isinstance(entry, str) else entry
        parameters = inspect.signature(creator).parameters
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
            for key in self.config:
                if key not in (known := [*parameters, *also]):
                    raise unknown(f"env_config key for {self.name}", key, known)
        given = self.config.keys() | getattr(self.maker, "kwargs", {})
        for name, parameter in parameters.items():
            named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if named and parameter.default is parameter.empty and name not in given:
                raise InputError(f"{self.name} needs the argument '{name}'; give it in env_config")


def _grad_mode_taker() -> Callable[[Any], None]:
    """To be made before an env is. torch is imported late: planning and reports do without it."""
    import torch

    from rllib_ugtc.envs.isolation import take_grad_mode

    return partial(take_grad_mode, before=torch.is_grad_enabled())
