"""`ugtc sweep`."""

import shlex
import sys
from pathlib import Path
from threading import Event

from rllib_ugtc.errors import InputError
from rllib_ugtc.runs.formatting import printable
from rllib_ugtc.runs.signals import interruption
from rllib_ugtc.tune import display
from rllib_ugtc.tune.manifest import Manifest
from rllib_ugtc.tune.plan import plan
from rllib_ugtc.tune.planner import Planner
from rllib_ugtc.tune.stages import ERROR
from rllib_ugtc.tune.storage import Storage
from rllib_ugtc.tune.sweep_file import SweepFile, blaming

MAX_NAMED = 20


def sweep(file: Path, out: str | None) -> None:
    sweep_file = SweepFile.read(file)
    with blaming(file):
        arms = plan(sweep_file)
    storage = Storage(out or str(Path("sweeps", file.stem)))
    if "/runtime_resources/working_dir_files/" in storage.location:
        raise InputError(
            f"{storage.location} is in the job's temporary copy of its working dir, which Ray "
            "deletes; give --out an absolute path that every node mounts, or a URI"
        )
    with storage.hold():
        manifest = Manifest(storage, sweep_file, arms)
        with blaming(file):
            manifest.restore()
        planner = Planner(manifest)
        done, total, *_ = display.counts(arms)
        _say(f"{total:,} trials in {storage.location}" + f", {done:,} already done" * bool(done))
        if manifest.left_out:
            _say(
                f"{manifest.left_out:,} earlier trials are no longer in {file}; their folders stay"
            )
        if manifest.run_format == 1:
            _say("An earlier release began this sweep; all its trials keep that one's defaults")
        if planner.is_over:
            manifest.save()
        else:
            _run(planner)
        storage.check_held()
        display.console().print(display.table(arms))
        complete = planner.is_over and not planner.failures
        _report(storage, complete=complete)
    if not complete:
        _name_missing(planner)
        command = shlex.join(["ugtc", "sweep", str(file), *(["--out", out] if out else [])])
        sys.exit(f"The sweep is not complete. To continue: {command}")


def _run(planner: Planner) -> None:
    from rllib_ugtc.tune.execution import cluster, execute

    begun = Event()
    with (
        interruption(has_begun=begun.is_set) as interrupted,
        cluster(planner.arms, planner.manifest.storage) as token,
    ):
        begun.set()
        planner.manifest.save()
        with display.progress(planner.arms) as show:
            execute(planner, token, interrupted, show)


def _report(storage: Storage, *, complete: bool) -> None:
    from rllib_ugtc.tune.report import write_report

    try:
        print(f"Report  {write_report(storage.location)}", flush=True)
    except InputError as error:
        if complete:
            raise
        _say(f"No report: {error}")


def _name_missing(planner: Planner) -> None:
    storage = planner.manifest.storage
    for folder, error in list(planner.failures.items())[:MAX_NAMED]:
        _say(f"failed: {folder}: {error}")
        if storage.read(f"{folder}/{ERROR}") is not None:
            _say(f"  traceback in {storage.location}/{folder}/{ERROR}")
    trials = (trial for arm in planner.arms for trial in arm.trials)
    unfinished = [trial for trial in trials if not trial.is_done and not trial.error]
    for trial in sorted(unfinished, key=lambda trial: -trial.env_steps)[:MAX_NAMED]:
        where = f", saved at {trial.env_steps:,} steps" if trial.env_steps else ""
        _say(f"unfinished: {trial.folder}{where}")
    for what, count in (("failed", len(planner.failures)), ("unfinished", len(unfinished))):
        if count > MAX_NAMED:
            _say(f"{what}: {count - MAX_NAMED:,} more")


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
