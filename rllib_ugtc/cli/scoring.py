"""`ugtc evaluate` and `ugtc calibrate`."""

import json
import sys
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Any

from rllib_ugtc.agent.saved import SavedRun
from rllib_ugtc.agent.video import record_video
from rllib_ugtc.core.acceleration.kernels import torch_threads
from rllib_ugtc.runs import checkpoint
from rllib_ugtc.runs.formatting import format_score, printable
from rllib_ugtc.sampling.evaluation import shortfall, standalone_evaluator


def evaluate(
    run: Path, changes: dict[str, Any], *, best: bool, video: Path | None, as_json: bool
) -> None:
    with redirect_stdout(sys.stderr), torch_threads(1):  # an env may print
        saved = SavedRun(run, changes, best=best)
        agent, source, settings = saved.agent(), saved.env(), saved.settings
        longest = saved.longest_episode
        progress = checkpoint.load(run, best=best, groups=["model"]).progress
        cut = progress.get("evaluation_cut") if saved.on_training_env else None
        shown = record_video(agent, source, settings, video, longest, cut) if video else None
        with closing(standalone_evaluator(source, settings)) as evaluator:
            evaluator.act_as(agent.observation_codec, agent.action_codec)
            score = evaluator.score(agent.model, fresh=True, longest=longest, cut_at=cut).as_dict()
    mean, std = score["return_mean"], score["return_std"]
    if as_json:
        print(json.dumps(score))
        return
    print(
        f"{settings.method} on {printable(settings.env)}: {format_score(mean, std)} over "
        f"{score['episodes']} episodes{', with drawn actions' * settings.evaluation_explore}"
    )
    if shown is not None:
        print(f"{video} shows an episode with a return of {format_score(shown)}")
    if saved.on_training_env and (hint := shortfall(settings, mean, std, saved.returns)):
        print(hint, file=sys.stderr)


def calibrate(run: Path, changes: dict[str, Any], *, as_json: bool) -> None:
    from rllib_ugtc.agent import calibration

    with redirect_stdout(sys.stderr), torch_threads(1):
        result = calibration.calibrate(run, changes)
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
