"""Imports point one way: cli, tune, rllib, then the rest."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest
from helpers import python

import rllib_ugtc

ROOT = Path(rllib_ugtc.__file__).parent
LAYERS = ["cli", "tune", "rllib"]


def imports(source, package):
    """Every dotted name that the source imports, those inside functions included."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def allowed(part, name):
    library, inner, *_ = [*name.split("."), ""]
    if part == "core":
        return inner == "core" if library == "rllib_ugtc" else library not in ("ray", "gymnasium")
    above = LAYERS[: LAYERS.index(part)] if part in LAYERS else LAYERS
    if library == "rllib_ugtc":
        return inner not in above
    return library != "ray" or part in LAYERS


def test_each_part_imports_only_what_lies_below_it():
    found = [
        (file.relative_to(ROOT), name)
        for file in ROOT.rglob("*.py")
        if file.parent != ROOT or not file.name.startswith("__")
        for name in imports(
            file.read_text("utf-8"), ".".join(file.parent.relative_to(ROOT.parent).parts)
        )
    ]
    assert len(found) > 100
    assert [(file, name) for file, name in found if not allowed(file.parts[0], name)] == []


@pytest.mark.parametrize(
    ("part", "source"),
    [
        ("core", "import gymnasium.spaces"),
        ("core", "from rllib_ugtc.envs import spaces"),
        ("envs", "def late():\n    from ray import tune"),
        ("rllib", "from .. import tune"),
        ("tune", "from rllib_ugtc import cli"),
        ("runs", "import rllib_ugtc.rllib.config"),
    ],
)
def test_the_check_notices_an_import_that_points_up(part, source):
    (name,) = imports(source, f"rllib_ugtc.{part}")
    assert not allowed(part, name)


def test_help_and_a_wrong_setting_import_nothing_slow():
    code = """
import sys
import rllib_ugtc.cli, rllib_ugtc.settings.resolve
print({"ray", "torch", "gymnasium"} & set(sys.modules))
"""
    assert python(code).stdout == "set()\n"
