"""From `module:name` to the class or function that it names."""

import importlib
import inspect
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

import gymnasium as gym

from rllib_ugtc.errors import InputError, unknown
from rllib_ugtc.settings.kinds import ClassRef, Wrapper, class_name, wrapper_parts
from rllib_ugtc.settings.reading import UNSAVED

type WrapperCall = tuple[type[gym.Wrapper], dict[str, Any]]


def module_of(name: str, what: str) -> ModuleType:
    """Import the module of `module:name`. A name from a saved run must pass `runs.trust` first."""
    module, _, key = name.rpartition(":")
    if module.endswith(".py") or not all(part.isidentifier() for part in module.split(".")):
        raise InputError(f"'{module}' is no module's name; for ./my_env.py, write my_env:{key}")
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"cannot import '{module}' for {what} '{name}': {error}") from None


def _wrapper_class(named: ClassRef) -> type[gym.Wrapper]:
    found: Any = named
    if isinstance(named, str):
        home, key = module_of(named, "wrapper"), named.rpartition(":")[2]
        if (found := getattr(home, key, None)) is None:
            raise unknown(f"wrapper in {home.__name__}", key, dir(home))
    if not (isinstance(found, type) and issubclass(found, gym.Wrapper)):
        raise InputError(f"wrapper '{class_name(named)}' is no subclass of gymnasium.Wrapper")
    return found


def find_wrappers(entries: Iterable[Wrapper]) -> tuple[WrapperCall, ...]:
    """The setting `wrappers`, as classes with their arguments."""
    calls = []
    for named, arguments in map(wrapper_parts, entries):
        kind, name = _wrapper_class(named), class_name(named)
        check_saved_whole(f"the arguments of the wrapper {name}", "wrappers", arguments)
        try:
            inspect.signature(kind).bind(None, **arguments)
        except TypeError as error:
            raise InputError(f"wrappers gives {name} the arguments {arguments}: {error}") from None
        calls.append((kind, arguments))
    return tuple(calls)


def check_saved_whole(what: str, setting: str, values: Mapping[str, Any]) -> None:
    if lost := [key for key, value in values.items() if UNSAVED in repr(value)]:
        raise InputError(
            f"'{lost[0]}' in {what} was not saved, as Python objects never are; give "
            f"it again, with --set or as in UGTC.from_checkpoint(path, {setting}=...)"
        )
