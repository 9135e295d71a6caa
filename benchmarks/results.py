"""Keeps a sweep's outcome in the repository, and makes the results page's tables and curves of it.

python -m benchmarks.results keep sweeps/NAME    adds its finished trials to results/NAME.jsonl
python -m benchmarks.results show NAME           prints the tables, and draws docs/images/NAME.png
"""

import argparse
import json
from collections.abc import Callable
from itertools import cycle
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from benchmarks.command import print_header, print_row
from rllib_ugtc.runs.plotting import figure
from rllib_ugtc.tune.report import formats, tables
from rllib_ugtc.tune.report.figures import BY_STEPS, COLOURS, Line, align, draw_bands
from rllib_ugtc.tune.report.folder import Folder
from rllib_ugtc.tune.report.reading import read_trials
from rllib_ugtc.tune.report.run import Run, Status, Summary
from rllib_ugtc.tune.report.study import Cell, Study
from rllib_ugtc.tune.statistics import mean

KEPT = Path(__file__).with_name("results")
IMAGES = Path(__file__).parents[1] / "docs" / "images"
POINTS = 20  # of each curve
PALETTE = (*COLOURS, "#8c564b", "#bcbd22", "#17becf", "#e31a1c")


def keep(sweep: Path) -> None:
    file = KEPT / f"{sweep.name}.jsonl"
    records = {record["folder"]: record for record in (_read(file) if file.exists() else [])}
    for trial in read_trials(Folder(str(sweep)))[0]:
        if trial.status == Status.FINISHED and trial.summary:
            records[str(trial.folder)] = {
                "folder": str(trial.folder),
                "variant": trial.variant,
                "chosen": trial.chosen,
                "summary": trial.summary.model_dump(),
                "metrics": _thinned(trial.metrics),
            }
    lines = (json.dumps(records[name], separators=(",", ":")) for name in sorted(records))
    file.write_text("".join(f"{line}\n" for line in lines))


def _thinned(metrics: dict[str, np.ndarray]) -> dict[str, list[float]]:
    rows = np.flatnonzero(np.isfinite(metrics["episode_return_mean"]))
    rows = rows[np.unique(np.linspace(0, len(rows) - 1, POINTS).round().astype(int))]
    whole = {name: c[rows] for name, c in metrics.items() if np.isfinite(c[rows]).all()}
    return {name: [float(f"{x:.4g}") for x in column] for name, column in whole.items()}


def _read(file: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, file.read_text().splitlines()))


def load(name: str) -> Study:
    trials = []
    for record in _read(KEPT / f"{name}.jsonl"):
        trial = Run(PurePosixPath(record["folder"]), PurePosixPath(name), status=Status.FINISHED)
        trial.variant, trial.chosen = record["variant"], record["chosen"]
        trial.summary = Summary(**record["summary"])
        trial.metrics = {key: np.array(column) for key, column in record["metrics"].items()}
        trial.identify(trial.summary)
        trials.append(trial)
    return Study(trials, [])


def _over_the_run(cell: Cell, column: str) -> np.ndarray:
    return np.array([t.metrics[column].mean() for t in cell.finished if column in t.metrics])


def _gate(cell: Cell) -> str:
    return f"{gates.mean():.2f}" if len(gates := _over_the_run(cell, "gate_mean")) else ""


FIGURES: dict[str, Callable[[Cell], str]] = {
    "Final return": lambda cell: formats.spelled(mean(cell.scores)),
    "Seconds": lambda cell: f"{np.mean([s.train_seconds for s in cell.summaries]):.0f}",
    "Training return over the run": lambda cell: formats.spelled(
        mean(_over_the_run(cell, "episode_return_mean"))
    ),
    "Gate over the run": _gate,
}


def print_figures(study: Study) -> None:
    for title, figure_of in FIGURES.items():
        print_header(title, *(task.name for task in study.tasks))
        for arm in study.entries:
            cells = [figure_of(t.scored[arm]) if arm in t.scored else "" for t in study.tasks]
            print_row([f"`{arm.method}` {arm.variant}".strip(), *cells])
        print()


def draw_curves(study: Study, path: Path) -> None:
    with figure(3.4 * len(study.tasks) + 2, 3) as picture:
        panels = picture.subplots(1, len(study.tasks), squeeze=False)[0]
        colours = dict(zip(study.entries, cycle(PALETTE)))
        for task, axes in zip(study.tasks, panels, strict=True):
            lines = [Line(cell, colours[arm]) for arm, cell in task.scored.items()]
            draw_bands(axes, [(line, align(BY_STEPS.of(line.cell.finished))) for line in lines])
            axes.set(title=task.name, xlabel="env steps")
            axes.locator_params(nbins=4)
        panels[0].set_ylabel(BY_STEPS.title)
        handles = [panels[0].plot([], color=colour)[0] for colour in colours.values()]
        picture.legend(handles, map(str, colours), loc="outside right upper", fontsize=8)
        picture.savefig(path, dpi=90)


def show(name: str) -> None:
    study = load(name)
    print(study.headline, end="\n\n")
    print_figures(study)
    made = tables.tabulate(study)
    print(
        formats.to_markdown(name, study, {key: made[key] for key in ("aggregate", "improvement")})
    )
    draw_curves(study, IMAGES / f"{name}.png")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("action", choices=["keep", "show"])
    parser.add_argument("study")
    options = parser.parse_args()
    keep(Path(options.study)) if options.action == "keep" else show(options.study)


if __name__ == "__main__":
    main()
