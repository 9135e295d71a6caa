"""The learning-curve picture of one run."""

from pathlib import Path

import numpy as np

from rllib_ugtc.runs.files import replacing
from rllib_ugtc.runs.logs import read_table
from rllib_ugtc.runs.plotting import figure

PICTURE = "learning_curve.png"


def draw_curve(run: Path, title: str) -> None:
    table = read_table(run)
    steps, mean, spread = (table[k] for k in ("env_steps", "eval_return_mean", "eval_return_std"))
    evaluated = ~np.isnan(mean)
    with figure(7, 4) as picture, replacing(run / PICTURE) as draft:
        axes = picture.subplots()
        axes.plot(steps, table["episode_return_mean"], label="training, last 100 episodes")
        if evaluated.any():
            points = steps[evaluated], mean[evaluated], spread[evaluated]
            axes.errorbar(*points, fmt="o", ms=4, capsize=2, label="evaluation, mean ± sd")
        axes.set(title=title, xlabel="env steps", ylabel="return", xlim=(0, None))
        axes.legend()
        picture.savefig(draft, format="png")
