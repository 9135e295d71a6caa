"""The `ugtc` command. Each subcommand imports what it needs itself, so that `--help` is quick."""

import logging
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from rllib_ugtc.errors import InputError
from rllib_ugtc.runs.files import WriteError
from rllib_ugtc.runs.formatting import printable

app = typer.Typer(
    help="Reinforcement learning on Ray RLlib, with uncertainty-gated advantages.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Run = Annotated[Path, Argument(metavar="RUN", help="A run folder, or a checkpoint")]
Best = Annotated[bool, Option("--best", help="The best policy, not the latest")]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else")]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="One setting; may be repeated")
]
Env = Annotated[
    str | None,
    Option("--env", metavar="ENV", help="The env; a module:function must be named again"),
]


def _changes(assignments: list[str] | None, **flags: Any) -> dict[str, Any]:
    """The settings of `--set`, and of those options that were given."""
    from rllib_ugtc.cli.training import assignment

    typed = dict(map(assignment, assignments or []))
    return typed | {name: value for name, value in flags.items() if value}


@app.command()
def train(
    method: Annotated[str, Argument(help="Such as ppo or ugtc-ppo; see `ugtc list`")],
    env: Annotated[
        str, Argument(help="A Gymnasium id, module:Id, module:Class or module:function")
    ],
    steps: Annotated[
        str | None, Option(metavar="N", help="Env steps, such as 100k or 2M", show_default="preset")
    ] = None,
    seed: Annotated[str | None, Option(metavar="N", help="Random seed", show_default="0")] = None,
    out: Annotated[
        Path | None, Option(metavar="RUN", help="The run folder", show_default="under runs/")
    ] = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="Settings in YAML")] = None,
    assignments: Assignments = None,
    no_preset: Annotated[bool, Option("--no-preset", help="Ignore the task's preset")] = False,
) -> None:
    """Train an agent into a run folder."""
    from rllib_ugtc.cli import training

    flags = {"method": method, "env": env, "steps": steps, "seed": seed}
    training.train(flags, config, assignments or [], out, preset=not no_preset)


@app.command()
def resume(
    run: Annotated[Path, Argument(metavar="RUN", help="A run folder")],
    steps: Annotated[str | None, Option(metavar="N", help="A new total of env steps")] = None,
    env: Env = None,
) -> None:
    """Continue a run from its newest whole checkpoint."""
    from rllib_ugtc.cli import training

    training.resume(run, steps, env)


@app.command()
def evaluate(
    run: Run,
    episodes: Annotated[
        int | None, Option(metavar="N", min=1, help="How many", show_default="as in training")
    ] = None,
    best: Best = False,
    video: Annotated[
        Path | None, Option(metavar="FILE", help="Also record one episode: .mp4, .webm or .gif")
    ] = None,
    explore: Annotated[
        bool, Option("--explore", help="Draw the actions from the policy, as training does")
    ] = False,
    env: Env = None,
    assignments: Assignments = None,
    as_json: Json = False,
) -> None:
    """Score a run's policy, by default with its most likely actions."""
    from rllib_ugtc.cli import scoring

    changes = _changes(
        assignments, env=env, evaluation_duration=episodes, evaluation_explore=explore
    )
    scoring.evaluate(run, changes, best=best, video=video, as_json=as_json)


@app.command()
def export(
    run: Run,
    file: Annotated[Path, Argument(metavar="FILE.onnx", help="Where to write")],
    best: Best = False,
    critics: Annotated[
        bool, Option("--critics", help="Add the critics' values and the gate as outputs")
    ] = False,
) -> None:
    """Write a run's policy as an ONNX file, from raw observations to the env's actions."""
    if file.suffix.lower() != ".onnx":
        raise InputError(f"the file to write, {file}, must end in .onnx")
    from rllib_ugtc.agent.export import export
    from rllib_ugtc.agent.saved import SavedRun

    inputs, outputs = export(SavedRun(run, best=best).agent(), file, critics=critics)
    print(f"Wrote {file}\nInputs   {', '.join(inputs)}\nOutputs  {', '.join(outputs)}")


@app.command()
def calibrate(
    run: Run, env: Env = None, assignments: Assignments = None, as_json: Json = False
) -> None:
    """Check a run's value intervals against exact values, or against fresh returns."""
    from rllib_ugtc.cli import scoring

    scoring.calibrate(run, _changes(assignments, env=env), as_json=as_json)


@app.command()
def sweep(
    file: Annotated[Path, Argument(metavar="FILE.yaml", help="Methods, envs, seeds and more")],
    out: Annotated[
        str | None, Option(metavar="DIR", help="A folder or a URI", show_default="under sweeps/")
    ] = None,
) -> None:
    """Run a sweep on Tune. The same command again resumes it."""
    from rllib_ugtc.cli import sweeping

    sweeping.sweep(file, out)


@app.command()
def report(
    folder: Annotated[str, Argument(metavar="DIR", help="A folder of runs, or a URI")],
) -> None:
    """Write DIR/report.html, with CSV and Markdown tables beside it."""
    from rllib_ugtc.tune.report import write_report

    print(write_report(folder))


@app.command("list")
def list_all(
    markdown: Annotated[bool, Option("--markdown", help="As the reference page")] = False,
) -> None:
    """Show the methods, presets and settings."""
    from rllib_ugtc.cli import listing

    if markdown:
        print(listing.markdown(), end="")
    else:
        listing.show()


def main() -> None:
    sys.path.append(str(Path.cwd()))  # for `module:Id`; `python -m` has it there already
    logging.basicConfig(format="%(message)s")
    try:
        app(prog_name="ugtc")
    except InputError as error:
        print("ugtc:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        sys.exit(2)
    except WriteError as error:
        sys.exit(f"ugtc: {error}")
