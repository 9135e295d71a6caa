"""`ugtc evaluate`."""

import json
import sys
from contextlib import closing, redirect_stdout
from pathlib import Path

from rllib_ugtc.agent import load_agent
from rllib_ugtc.core.kernels import torch_threads
from rllib_ugtc.envs.source import EnvSource
from rllib_ugtc.evaluation import Evaluator


def evaluate(run: Path, episodes: int | None, *, best: bool, as_json: bool) -> None:
    agent = load_agent(run, best=best)
    settings = agent.settings
    with redirect_stdout(sys.stderr), torch_threads(1):  # an env may print
        source = EnvSource.find(settings.env, settings.env_config)
        with closing(
            Evaluator(source, settings, episodes or settings.evaluation_duration)
        ) as judge:
            score = judge.score(agent.model, fresh=True).as_dict()
    if as_json:
        print(json.dumps(score))
    else:
        print(
            f"{settings.method} on {settings.env}: {score['return_mean']:.1f} ± "
            f"{score['return_std']:.1f} over {score['episodes']} episodes"
        )
