"""Are a run's value intervals honest, and how narrow are they?"""

import json
import os
from pathlib import Path
from typing import Any

import torch

from rllib_ugtc.agent import Agent, load_agent
from rllib_ugtc.calibration.pictures import draw_calibration, draw_maps
from rllib_ugtc.calibration.scores import score
from rllib_ugtc.calibration.truth import Truth, true_values
from rllib_ugtc.envs.source import EnvSource
from rllib_ugtc.runs.files import write_text

RESULT = "calibration.json"


def assess(agent: Agent, source: EnvSource | None = None) -> tuple[dict[str, Any], Truth]:
    """The figures for an agent's intervals, and the truth that they were held against."""
    beliefs, settings = agent.beliefs, agent.settings
    truth = true_values(agent, source or EnvSource.find(settings.env, settings.env_config))
    means, deviations = beliefs(torch.from_numpy(truth.points))
    return score(means.numpy(), deviations.numpy(), truth), truth


def calibrate(run: str | os.PathLike[str]) -> dict[str, Any]:
    """Assess a run's latest agent, and leave the figures and pictures in its folder."""
    agent, folder = load_agent(run), Path(run).expanduser()
    folder = folder if folder.is_dir() else folder.parent
    result, truth = assess(agent)
    title = f"{agent.settings.method} on {agent.settings.env}"
    pictures = [draw_calibration(result, title, folder / "calibration.png")]
    if truth.mdp and truth.mdp.side:
        pictures.append(draw_maps(agent, truth.mdp, title, folder / "maps.png"))
    write_text(folder / RESULT, json.dumps(result, indent=2) + "\n")
    return result | {"pictures": [str(picture) for picture in pictures]}
