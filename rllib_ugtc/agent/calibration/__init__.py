"""Are a run's value intervals honest, and how narrow are they?"""

import json
import os
from pathlib import Path
from typing import Any

import torch

from rllib_ugtc.agent.agent import load_agent
from rllib_ugtc.agent.calibration.pictures import draw_calibration, draw_maps
from rllib_ugtc.agent.calibration.scores import score
from rllib_ugtc.agent.calibration.truth import true_values
from rllib_ugtc.runs.files import write_text
from rllib_ugtc.runs.folder import CALIBRATION, CALIBRATION_PICTURE, MAPS
from rllib_ugtc.runs.trust import saved_env


def calibrate(run: str | os.PathLike[str]) -> dict[str, Any]:
    """Assess a run's latest agent, and leave the figures and pictures in its folder."""
    agent, folder = load_agent(run), Path(run).expanduser()
    folder = folder if folder.is_dir() else folder.parent
    beliefs, settings = agent.beliefs, agent.settings
    truth = true_values(agent, saved_env(settings, run))
    means, deviations = beliefs(torch.from_numpy(truth.points))
    result = score(means.numpy(), deviations.numpy(), truth)
    title = f"{settings.method} on {settings.env}"
    pictures = [draw_calibration(result, title, folder / CALIBRATION_PICTURE)]
    if truth.mdp and truth.mdp.side:
        pictures.append(draw_maps(agent, truth.mdp, title, folder / MAPS))
    write_text(folder / CALIBRATION, json.dumps(result, indent=2) + "\n")
    return result | {"pictures": [str(picture) for picture in pictures]}
