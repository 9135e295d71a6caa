"""The calibration plot, and for grids the maps of value, width and policy."""

from pathlib import Path
from typing import Any

import numpy as np

from rllib_ugtc.agent.agent import Agent
from rllib_ugtc.agent.calibration.truth import tabulate
from rllib_ugtc.envs.tabular.mdp import MDP, MOVES
from rllib_ugtc.runs.files import replacing
from rllib_ugtc.runs.plotting import figure


def draw_calibration(result: dict[str, Any], title: str, path: Path) -> Path:
    rows = result["levels"]
    with figure(5, 4.6) as picture, replacing(path) as draft:
        axes = picture.subplots()
        axes.plot((0.4, 1), (0.4, 1), "--", color="grey", label="honest")
        axes.plot([r["level"] for r in rows], [r["coverage"] for r in rows], "o-", label="this run")
        for row in rows:
            place = row["level"], row["coverage"]
            offset: Any = {"xytext": (-6, 4), "textcoords": "offset points", "ha": "right"}
            axes.annotate(f"width {row['width']:.3g}", place, fontsize=8, **offset)
        axes.set(title=title, xlabel="stated level", ylabel="share of true values covered")
        axes.legend(loc="lower right")
        picture.savefig(draft, format="png")
    return path


def draw_maps(agent: Agent, mdp: MDP, title: str, path: Path) -> Path:
    assert mdp.side
    states, square = np.arange(len(mdp.start)), (mdp.side, mdp.side)
    value, low, high = agent.value_interval(mdp.observe(states))
    _, policy = tabulate(agent, mdp)
    live = ~mdp.terminal
    with figure(13, 4.2) as picture, replacing(path) as draft:
        *maps, arrows = picture.subplots(1, 3)
        shown = {"value": value, "width of the 95% interval": high - low}
        for axes, (name, figures) in zip(maps, shown.items(), strict=True):
            image = axes.imshow(np.where(live, figures, np.nan).reshape(square), origin="lower")
            picture.colorbar(image, shrink=0.8)
            axes.set(title=name, xticks=[], yticks=[])
        for move, share in zip(MOVES, policy[live].T, strict=True):
            arrows.quiver(
                states[live] % mdp.side, states[live] // mdp.side, *(move[:, None] * share),
                angles="xy", scale_units="xy", scale=1.3, width=0.005, minlength=0,
            )  # fmt: skip
        edges = (-0.5, mdp.side - 0.5)
        arrows.set(title="policy", xlim=edges, ylim=edges, aspect="equal", xticks=[], yticks=[])
        picture.suptitle(title)
        picture.savefig(draft, format="png")
    return path
