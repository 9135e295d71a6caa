"""`ugtc list`, and the reference page, both from the settings' own declarations."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from rllib_ugtc.settings.foreign import FOREIGN
from rllib_ugtc.settings.method import BACKBONES, METHODS, Method
from rllib_ugtc.settings.resolve import presets
from rllib_ugtc.settings.schema import Settings, declared, owners

Section = tuple[str, tuple[str, ...], list[tuple[str, ...]]]

_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤"}
_BOUNDS |= {"ge": "≥", "gt": ">", "le": "≤"}


def _inline(value: Any) -> str:
    return json.dumps(value).replace('"', "") or "none"


def _allowed(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return ", ".join(dict.fromkeys(map(_allowed, schema["anyOf"])))
    if "enum" in schema or "const" in schema:
        return ", ".join(schema.get("enum") or [schema["const"]])
    if isinstance(schema.get("additionalProperties"), dict):
        return "schedule"
    if schema["type"] == "array":
        return "schedule" if schema["items"]["type"] == "array" else "list of integers"
    bounds = (f"{sign} {schema[key]:g}" for key, sign in _BOUNDS.items() if key in schema)
    return " ".join([schema["type"], *bounds])


def _described(methods: list[Method]) -> str:
    backbones = list(dict.fromkeys(method.backbone for method in methods))
    words = [", ".join(backbones)] * (len(backbones) < len(BACKBONES))
    for part in ("ugtc", "lt"):
        if len(taken := {getattr(method, part) for method in methods}) == 1:
            words.append(f"{'with' if taken.pop() else 'without'} {part}-")
    return "; ".join(words) or "all"


def _sections() -> Iterator[Section]:
    yield "Methods", ("Method", "What it is"), [(n, m.description) for n, m in METHODS.items()]

    tasks = {task: by_backbone for task, by_backbone in presets().items() if task != "default"}
    budgets: list[tuple[str, ...]] = [
        (task, ", ".join(f"{backbone} {own['steps']}" for backbone, own in by_backbone.items()))
        for task, by_backbone in tasks.items()
    ]
    yield "Presets", ("Task", "Backbones and their steps"), budgets

    schemas = Settings.model_json_schema()["properties"]
    for group, names in groupby(Settings.model_fields, lambda name: declared(name)["group"]):
        rows: list[tuple[str, ...]] = []
        for name in names:
            default = _inline(schemas[name]["default"])
            for backbone, own in presets()["default"].items():
                if name in own and _inline(own[name]) != _inline(schemas[name]["default"]):
                    default += f" ({backbone}: {_inline(own[name])})"
            meaning = schemas[name]["description"]
            if needs := declared(name)["needs"]:
                switch = needs.partition("=")[0].removesuffix("!")
                everywhere = set(owners(name)) <= set(owners(switch))
                meaning += f". Needs {needs}" + ("" if everywhere else ", where that is a setting")
            rows.append((name, default, _allowed(schemas[name]), _described(owners(name)), meaning))
        yield f"Settings: {group}", ("Name", "Default", "Values", "Methods", "Meaning"), rows


def _foreign_names() -> Section:
    rows: list[tuple[str, ...]] = [
        (
            "`, `".join(entry.names.split()),
            _described([m for m in METHODS.values() if entry.only in m.traits])
            if entry.only
            else "",
            entry.advice,
            ", ".join(map(_inline, entry.accepted)),
        )
        for entry in FOREIGN
    ]
    header = "Name", "Only for", "Here", "Values that are accepted"
    return "Names from RLlib, Stable-Baselines3 and RL Zoo", header, rows


def show() -> None:
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    for title, header, rows in _sections():
        table = Table(*header, title=title, title_justify="left", box=box.SIMPLE_HEAD)
        table.columns[0].no_wrap = True
        for row in rows:
            table.add_row(*row)
        console.print(table)


def markdown() -> str:
    lines = [
        "# Reference",
        "",
        "Written by `ugtc list --markdown`. [Training](training.md) says how settings combine.",
    ]
    for title, header, rows in (*_sections(), _foreign_names()):
        lines += ["", f"## {title}", "", f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
        lines += [f"| `{name}` | {' | '.join(rest)} |" for name, *rest in rows]
    return "\n".join(lines) + "\n"
