"""From an env's name to a batch of it, on the fastest path that it has."""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator, parse_env_id
from gymnasium.vector import AutoresetMode, VectorEnv

from rllib_ugtc.envs.batches import CartPoles, EnvList
from rllib_ugtc.envs.bullet.split import SplitBatch
from rllib_ugtc.envs.bullet.tasks import BULLET_TASKS, make_bullet
from rllib_ugtc.envs.lockstep import LOCKSTEP
from rllib_ugtc.envs.quiet import quiet
from rllib_ugtc.errors import InputError, unknown
from rllib_ugtc.settings.reading import UNSAVED, number

_CARTPOLE = "gymnasium.envs.classic_control.cartpole:CartPoleVectorEnv"
_CONFIG_NAMES = ("config", "env_config", "cfg", "env_cfg", "context", "env_context", "ctx", "_")
_OWN_ENVS = "For an env of your own, give `module:Id`, where importing the module registers it."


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
    def find(name: str, config: dict[str, Any]) -> EnvSource:
        """Look up a Gymnasium id, `module:Id` or `module:Class`, importing the module.

        A name that was read from a run must first pass `runs.trust.check_brings_no_code`.
        """
        module, _, key = name.rpartition(":")
        if UNSAVED in repr(config):
            raise InputError(
                f"env_config={config} held Python objects, which are never saved; give it again, "
                "as in UGTC.from_checkpoint(path, env_config=...)"
            )
        if (
            module
            and not all(part.isidentifier() for part in module.removesuffix(".py").split("."))
        ) or module.endswith(".py"):
            raise InputError(f"'{module}' is no module's name; for ./my_env.py, write my_env:{key}")
        if module:
            try:
                home = importlib.import_module(module)
            except ModuleNotFoundError as error:
                raise InputError(f"cannot import '{module}' for env '{name}': {error}") from None
            if key not in gym.registry and isinstance(getattr(home, key, None), type):
                if not issubclass(getattr(home, key), gym.Env):  # it would be called with `config`
                    raise InputError(f"env '{name}' is no subclass of gymnasium.Env")
                return EnvSource(name, getattr(home, key), config)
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
        return None if limit == -1 else limit  # Gymnasium's "no limit"

    @property
    def uses_pybullet(self) -> bool:
        return "pybullet" in str(getattr(self.maker, "entry_point", ""))

    def batch(self, count: int, worker: int = 0, cores: int = 1) -> VectorEnv:
        with self._needs_named():
            return self._vectorized(count, cores) or EnvList(self.several(count, worker))

    def several(self, count: int, worker: int = 0) -> list[gym.Env]:
        with self._needs_named():
            return [self.one(worker, index) for index in range(count)]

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
        if isinstance(self.maker, EnvSpec):
            self._check_config(self.maker.entry_point, "max_episode_steps")
            with quiet() if self.uses_pybullet else nullcontext():
                return gym.make(self.maker, disable_env_checker=True, **self.config | extra)
        first = next(iter(inspect.signature(self.maker).parameters), None)
        if isinstance(self.maker, type) and (first not in _CONFIG_NAMES or first in self.config):
            self._check_config(self.maker)
            env = self.maker(**self.config | extra)  # Gymnasium's convention, and below RLlib's
        else:
            config = EnvConfig(self.config | extra)
            config.worker_index, config.vector_index = worker, index
            config.num_workers = self.num_workers
            env = self.maker(config)
        if hasattr(env, "possible_agents") or not isinstance(env, gym.Env):
            raise InputError(
                f"{self.name} is a {type(env).__name__}, not a single-agent gymnasium.Env; "
                "multi-agent and vector envs are not supported here"
            )
        for name in ("observation_space", "action_space"):
            if not hasattr(env, name):
                raise InputError(f"{self.name} has no {name}; set it in __init__")
        return env

    def _vectorized(self, count: int, cores: int) -> VectorEnv | None:
        spec = self.maker
        if not isinstance(spec, EnvSpec) or spec.additional_wrappers:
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
        return entry(num_envs=count, **spec.kwargs | mode | self.config | limit)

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
