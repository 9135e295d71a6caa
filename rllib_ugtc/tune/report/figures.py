"""Each task's charts, as SVG. Names appear only in the page's legends, so they stay text."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rllib_ugtc.runs.plotting import figure
from rllib_ugtc.tune.report.pooling import grouped
from rllib_ugtc.tune.report.run import Entry, Run, Status
from rllib_ugtc.tune.report.study import Cell, Study, Task, leaders
from rllib_ugtc.tune.statistics import mean_band

if TYPE_CHECKING:
    from matplotlib.axes import Axes

POINTS = 120  # along a curve
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#333333")
GREY = "#b8bec6"

Series = tuple[np.ndarray, np.ndarray]


class Curve(NamedTuple):
    title: str
    x: str
    y: str
    best_so_far: bool = False
    limits: tuple[float, float] | None = None

    def of(self, trials: list[Run]) -> list[Series]:
        found = [(x, y) for x, y in (trial.series(self.x, self.y) for trial in trials) if len(x)]
        return [(x, np.maximum.accumulate(y)) for x, y in found] if self.best_so_far else found


BY_STEPS = Curve("Training return", "env_steps", "episode_return_mean")
BY_TIME = Curve("Training return, by wall time", "wall_seconds", "episode_return_mean")
BEST_EVALUATION = Curve("Best evaluation so far", "env_steps", "eval_return_mean", True)
BEST_TRAINING = Curve("Best training return so far", "env_steps", "episode_return_mean", True)
GATE = Curve("Mean gate: trust in the slow critics", "env_steps", "gate_mean", limits=(0, 1))
AXIS_NAMES = {"env_steps": "env steps", "wall_seconds": "seconds"}


class Line(NamedTuple):
    cell: Cell
    colour: str

    @property
    def seeds(self) -> int:
        return sum(bool(trial.metrics) for trial in self.cell.finished)


@dataclass
class Charts:
    task: str
    lines: list[Line]
    has_grey: bool = False
    pictures: dict[str, str] = field(default_factory=dict)  # data URIs, by title


def draw_charts(study: Study) -> list[Charts]:
    sets = [
        (task, entries) for task in study.tasks for entries in _split(leaders(list(task.scored)))
    ]
    everywhere: set[Entry] = set().union(*(entries for _, entries in sets))
    # An entry keeps its colour from chart to chart while there are colours enough.
    same = len(everywhere) <= len(COLOURS)
    charts = [
        _task_charts(task, entries, sorted(everywhere if same else entries))
        for task, entries in sets
    ]
    return [each for each in charts if each.pictures]


def _split(entries: set[Entry]) -> list[set[Entry]]:
    """Into sets that the colours can tell apart, each backbone staying with its methods."""
    sets: list[set[Entry]] = [set()]
    for _, family in sorted(grouped(entries, lambda entry: entry.backbone).items()):
        if sets[-1] and len(sets[-1]) + len(family) > len(COLOURS):
            sets.append(set())
        sets[-1].update(family)
    return sets


def _task_charts(task: Task, shown: set[Entry], palette: list[Entry]) -> Charts:
    charts, background = Charts(task.name, []), []
    elsewhere = {entry.backbone for entry in task.scored} - {entry.backbone for entry in shown}
    for cell in task.cells:
        if cell.entry.backbone in elsewhere:
            continue
        background += [[trial] for trial in cell.trials if trial.status == Status.STOPPED]
        if cell.entry in shown:
            charts.lines.append(Line(cell, COLOURS[palette.index(cell.entry) % len(COLOURS)]))
        elif cell.finished:
            background.append(cell.finished)
    charts.has_grey = bool(background)

    runs = [trial for line in charts.lines for trial in line.cell.finished if trial.metrics]
    evaluated = all(len(trial.series("env_steps", "eval_return_mean")[0]) > 1 for trial in runs)
    for curve in (BY_STEPS, BY_TIME, BEST_EVALUATION if evaluated else BEST_TRAINING, GATE):
        _draw_curves(charts, curve, background)
    _draw_calibration(charts)
    return charts


def align(seeds: list[Series], *, stepwise: bool = False) -> Series:
    """The seeds on one grid [points], as [seeds, points], over the stretch that all have reached.

    Beyond it, a mean would jump whenever a seed dropped out.
    """
    start, end = max(x[0] for x, _ in seeds), min(x[-1] for x, _ in seeds)
    grid = np.linspace(start, end, POINTS if start < end else int(start == end))
    if stepwise:
        return grid, np.array([y[np.searchsorted(x, grid, "right") - 1] for x, y in seeds])
    return grid, np.array([np.interp(grid, x, y) for x, y in seeds])


def _draw_curves(charts: Charts, curve: Curve, background: list[list[Run]]) -> None:
    def aligned(trials: list[Run]) -> Series | None:
        seeds = curve.of(trials)
        return align(seeds, stepwise=curve.best_so_far) if seeds else None

    front = [(line, found) for line in charts.lines if (found := aligned(line.cell.finished))]
    back = [found for trials in background if (found := aligned(trials))]
    if not front and not back:
        return
    with _picture(charts, curve.title, AXIS_NAMES[curve.x]) as axes:
        if back:  # as one broken line, which draws far faster than hundreds
            x = np.concatenate([np.append(grid, np.nan) for grid, _ in back])
            y = np.concatenate([np.append(values.mean(axis=0), np.nan) for _, values in back])
            axes.plot(x, y, color=GREY, linewidth=0.6, zorder=0.5)
        draw_bands(axes, front)
        axes.set(xlim=(0, None), ylim=curve.limits)
        axes.xaxis.set_major_formatter(lambda value, _: _short(value))


def _draw_calibration(charts: Charts) -> None:
    coverages, widths = [], []
    for line in charts.lines:
        found = [trial.calibration for trial in line.cell.finished if trial.calibration]
        seeds = [{each.level: each for each in one.levels} for one in found if one.levels]
        if seeds and (levels := sorted(set(seeds[0]).intersection(*seeds))):
            values = np.array([[(s[at].coverage, s[at].width) for at in levels] for s in seeds])
            coverages.append((line, (np.array(levels), values[..., 0])))
            widths.append((line, (np.array(levels), values[..., 1])))
    if coverages:
        with _picture(charts, "Coverage of value intervals", "stated level") as axes:
            axes.axline((1, 1), slope=1, color=GREY, linestyle="dashed", linewidth=1)
            draw_bands(axes, coverages, marked=True)
            axes.set(xlim=(None, 1), ylim=(0, 1.02))
        with _picture(charts, "Width of value intervals", "stated level") as axes:
            draw_bands(axes, widths, marked=True)
            axes.set(xlim=(None, 1), ylim=(0, None))


def draw_bands(axes: Axes, lines: list[tuple[Line, Series]], *, marked: bool = False) -> None:
    # The seeds set the view: the band of two or three may be many times as tall as the curves.
    for _, (grid, values) in lines:
        for edge in (values.min(axis=0), values.max(axis=0)):
            axes.update_datalim(np.column_stack([grid, edge]))
    axes.autoscale_view()
    axes.set_ylim(axes.get_ylim())
    for line, (grid, values) in reversed(lines):
        centre, low, high = mean_band(values)
        marker = "o" if marked or len(grid) == 1 else ""
        axes.plot(grid, centre, color=line.colour, marker=marker, ms=3.5)
        axes.fill_between(grid, low, high, color=line.colour, alpha=0.12, linewidth=0)


@contextmanager
def _picture(charts: Charts, title: str, x_name: str) -> Iterator[Axes]:
    with figure(4.6, 2.9) as picture:
        import matplotlib  # after `figure`, which keeps its first import out of the home folder

        style = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "report"}
        with matplotlib.rc_context(style):  # type: ignore[arg-type]
            picture.set_layout_engine(None)  # fixed margins halve the time
            axes = picture.add_axes((0.125, 0.16, 0.84, 0.78), xlabel=x_name)
            axes.locator_params(nbins=5)
            yield axes
            svg = io.BytesIO()
            picture.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    encoded = base64.b64encode(svg.getvalue()).decode()
    charts.pictures[title] = f"data:image/svg+xml;base64,{encoded}"


def _short(value: float) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"
