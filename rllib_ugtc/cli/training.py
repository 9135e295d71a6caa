"""`ugtc train` and `ugtc resume`."""

import re
import shlex
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from rllib_ugtc.cli.progress import progress_bar
from rllib_ugtc.envs.source import EnvSource
from rllib_ugtc.errors import EnvError, InputError
from rllib_ugtc.runs import checkpoint
from rllib_ugtc.runs.curve import PICTURE
from rllib_ugtc.runs.files import WriteError
from rllib_ugtc.runs.folder import CONFIG, SUMMARY, RunFolder, check_unused, read_config
from rllib_ugtc.runs.formatting import format_score, printable
from rllib_ugtc.runs.signals import interruption
from rllib_ugtc.runs.trust import check_saved, names_function
from rllib_ugtc.runs.versions import completed
from rllib_ugtc.settings.reading import parse_yaml, read_mapping
from rllib_ugtc.settings.resolve import merged, resolve, setting_of, switched_by
from rllib_ugtc.settings.schema import Settings


def train(
    flags: dict[str, str | None],
    file: Path | None,
    assignments: list[str],
    out: Path | None,
    *,
    preset: bool,
) -> None:
    from_file = read_config(file) if file else {}
    typed = merged(*(dict([assignment(text)]) for text in assignments))
    for name, value in flags.items():
        if value is not None and typed.setdefault(name, value) is not value:
            raise InputError(f"{name} is given both by --set and as {value!r}; keep one of them")
    sources = {setting_of(name): str(file) for name in from_file if setting_of(name) not in typed}
    settings = resolve(
        merged(from_file, typed), preset=preset, sources=sources, shared=switched_by(typed)
    )
    EnvSource.of(settings)
    if out:
        check_unused(out)
    _run(settings, out or _free_folder(settings), resume=False)


def resume(run: Path, steps: str | None, env: str | None = None) -> None:
    if not (run / CONFIG).is_file():
        raise InputError(f"{run} is not a run folder: it has no {CONFIG}")
    given = completed(read_mapping(run / CONFIG))
    typed = {name: value for name, value in (("steps", steps), ("env", env)) if value}
    sources = {name: str(run / CONFIG) for name in given if name not in typed}
    settings = resolve(given | typed, preset=False, sources=sources)
    if checkpoint.series(run) and (run / SUMMARY).exists():
        reached = checkpoint.load(run, groups=["model"]).progress["env_steps"]
        if reached >= settings.steps:
            print(f"{run} is finished, at {reached:,} steps; to go on, give a larger --steps")
            return
    check_saved(settings, run, env_given=bool(env))
    _run(settings, run, resume=True)


def assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or not value.strip():
        raise InputError(f"--set {text} is not of the form KEY=VALUE, as in --set lr=3e-4")
    return name.strip(), parse_yaml(value, f"--set {text}")


def _free_folder(settings: Settings) -> Path:
    name = re.sub(r"[^\w.-]", "_", f"{settings.method}_{settings.env}_seed{settings.seed}")
    paths = (Path("runs", name if n == 1 else f"{name}_{n}") for n in count(1))
    return next(path for path in paths if not path.exists())


def _run(settings: Settings, out: Path, *, resume: bool) -> None:
    from rllib_ugtc.rllib.config import UGTCConfig

    algorithm: Any = None
    with interruption(
        can_break=lambda: algorithm.is_stepping_envs, has_begun=lambda: algorithm is not None
    ) as interrupted:
        algorithm = UGTCConfig.of(settings, run_dir=out, resume=resume).build_algo()
        progress, recorder = algorithm.progress, algorithm.recorder
        if resume:
            _describe_resumption(algorithm)
        try:
            with _reported(), progress_bar(settings, progress) as show:
                while progress.env_steps < settings.steps and not interrupted.is_set():
                    algorithm.train()
                    show()
                if recorder.summary is None and not interrupted.is_set():
                    algorithm.finish()
        finally:
            place = _whereabouts(recorder.folder, out)
            with _reported():
                algorithm.stop()
    if place is None:
        sys.exit(f"Stopped at {progress.env_steps:,} steps; the run's folder is gone")
    if (summary := recorder.summary) is None:
        saved, reached = recorder.saved_steps, progress.env_steps
        state = (
            f"Stopped and saved at {saved:,} steps"
            if saved == reached and saved
            else f"Stopped at {reached:,} steps, of which {saved:,} are saved"
        )
        again = ["--env", settings.env] if names_function(settings.env) else []
        command = ["ugtc", "resume", str(place), *again]
        sys.exit(f"{state}. To continue: {printable(shlex.join(command))}")
    print(
        f"Score       {format_score(summary['eval_return_mean'], summary['eval_return_std'])} "
        f"over {summary['eval_episodes']} fresh episodes\n"
        f"Training    {summary['env_steps']:,} steps in {summary['train_seconds']:.1f} s\n"
        f"Run folder  {place}\n"
        f"Curve       {place / PICTURE}"
    )


def _whereabouts(folder: RunFolder, out: Path) -> Path | None:
    """The folder as it was typed, or its new name, or None if it was deleted."""
    try:
        return out if folder.path == out.expanduser().absolute() else folder.path
    except WriteError:
        return None


def _describe_resumption(algorithm: Any) -> None:
    if steps := algorithm.progress.env_steps:
        episodes = "in mid-episode" if algorithm.episodes_restored else "with new episodes"
        print(f"Resuming at {steps:,} steps, {episodes}", file=sys.stderr)
    else:
        print("There is no checkpoint yet; starting from the beginning", file=sys.stderr)
    for name, (before, now) in algorithm.changes.items():
        print(printable(f"{name} was {before} and is now {now}"), file=sys.stderr)


@contextmanager
def _reported() -> Iterator[None]:
    """Print a failure and go on, so that the run is saved and the way to resume it comes last."""
    try:
        yield
    except KeyboardInterrupt:
        pass
    except InputError:
        raise
    except (EnvError, FloatingPointError, WriteError) as error:
        print(f"ugtc: {error}", file=sys.stderr)
    except Exception:
        traceback.print_exc()
