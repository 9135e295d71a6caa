"""`ugtc evaluate` and `ugtc calibrate`."""

import json
import sys
from contextlib import closing, redirect_stdout
from pathlib import Path

from rllib_ugtc.agent.agent import load_agent
from rllib_ugtc.agent.video import film
from rllib_ugtc.core.acceleration.kernels import torch_threads
from rllib_ugtc.runs.trust import saved_env
from rllib_ugtc.sampling.evaluation import Evaluator


def evaluate(
    run: Path, episodes: int | None, *, best: bool, video: Path | None, as_json: bool
) -> None:
    agent = load_agent(run, best=best)
    settings = agent.settings
    with redirect_stdout(sys.stderr), torch_threads(1):  # an env may print
        source = saved_env(settings, run)
        filmed = video and film(agent, source, video)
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
        if video:
            print(f"{video} shows an episode with a return of {filmed:.1f}")


def calibrate(run: Path, *, as_json: bool) -> None:
    from rllib_ugtc.agent import calibration

    with redirect_stdout(sys.stderr), torch_threads(1):
        result = calibration.calibrate(run)
    if as_json:
        print(json.dumps(result))
        return
    exact = result["reference"] == "exact"
    truth = "exact values" if exact else f"fresh returns (± {result['reference_error']:.3g})"
    print(f"Against {truth} at {result['states']} states\n\nlevel  coverage     width     score")
    for row in result["levels"]:
        print("{level:5.0%}  {coverage:8.3f}  {width:8.3g}  {interval_score:8.3g}".format(**row))
    print(f"\nMSE against the policy's own values  {result['policy_mse']:.3g}")
    if "kl" in result:
        print(f"MSE against the optimal values       {result['mse']:.3g}")
        print(f"KL from the optimal policy           {result['kl']:.3g}")
    print("Pictures:", *result["pictures"])
