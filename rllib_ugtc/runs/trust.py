"""A run folder may come from a stranger: opening it must run none of their code."""

import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from rllib_ugtc.envs.source import EnvSource
from rllib_ugtc.errors import InputError
from rllib_ugtc.runs.checkpoint import FOLDER
from rllib_ugtc.settings.schema import Settings


def saved_env(settings: Settings, run: str | os.PathLike[str]) -> EnvSource:
    """The env of `settings`, which were read from `run`."""
    check_brings_no_code(settings.env, run)
    return EnvSource.find(settings.env, settings.env_config)


def check_brings_no_code(env: str, run: str | os.PathLike[str]) -> None:
    """Refuse a saved env name whose module is a program, or came with the run that names it."""
    module = env.rpartition(":")[0]
    if not module or module in sys.modules:
        return
    parts, folder = module.split("."), Path(run).expanduser().resolve()
    if "__main__" in parts:
        raise InputError(f"{run} names the env '{env}', whose module is a program; it was not run")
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
                f"{run} names the env '{env}' and brings its code, {found.origin}, which was not "
                "run; read it, and if you trust it, move it out of that folder"
            )
        places = list(found.submodule_search_locations or [])
