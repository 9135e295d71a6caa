"""A run folder may come from a stranger: opening it must run none of their code."""

import os
import shlex
import sys
from collections.abc import Container
from importlib.machinery import PathFinder
from pathlib import Path

import gymnasium as gym

from rllib_ugtc.envs.naming import module_of
from rllib_ugtc.errors import InputError
from rllib_ugtc.runs.checkpoint import FOLDER
from rllib_ugtc.settings.kinds import class_name, wrapper_parts
from rllib_ugtc.settings.schema import Settings

type Location = str | os.PathLike[str]


def check_saved(
    settings: Settings, run: Location, env_given: bool = False, given: Container[str] = ()
) -> None:
    """Check all the code that `settings` name, as they were read from `run`.

    The settings in `given`, and the env with `env_given`, come from the user, and need no check.
    """
    if "wrappers" not in given:
        for name, _ in map(wrapper_parts, settings.wrappers):
            check_brings_no_code(class_name(name), run, "wrapper")
    if "encoder" not in given:
        check_brings_no_code(class_name(settings.encoder), run, "encoder")
    if env_given or "env" in given:
        return
    check_brings_no_code(settings.env, run)
    if names_function(settings.env):  # unlike a subclass of gymnasium.Env, it could do anything
        raise InputError(
            f"{run} names the function '{settings.env}' as its env, and it was not called; if you "
            f"trust it, name it again: --env {shlex.quote(settings.env)}, or env=... in Python"
        )


def names_function(env: str) -> bool:
    """Whether `env` is `module:function`. This imports the module."""
    module, _, key = env.rpartition(":")
    try:
        found = getattr(module_of(env, "env"), key, None) if module else None
    except InputError:
        return False
    return callable(found) and not isinstance(found, type) and key not in gym.registry


def check_brings_no_code(name: str, run: Location, what: str = "env") -> None:
    """Refuse a saved name whose module is a program, or came with the run that names it."""
    module = name.rpartition(":")[0]
    if not module or module in sys.modules:
        return
    parts, folder = module.split("."), Path(run).expanduser().resolve()
    if "__main__" in parts:
        raise InputError(
            f"{run} names the {what} '{name}', whose module is a program; it was not run"
        )
    if folder.parent.name == FOLDER:
        folder = folder.parent
    if folder.name == FOLDER:
        folder = folder.parent
    places = sys.path
    for part in parts:  # as an import would search, but running no package on the way
        if (found := PathFinder.find_spec(part, places)) is None:
            return
        if found.origin and Path(found.origin).resolve().is_relative_to(folder):
            raise InputError(
                f"{run} names the {what} '{name}' and brings its code, {found.origin}, which was "
                "not run; read it, and if you trust it, move it out of that folder"
            )
        places = list(found.submodule_search_locations or [])
