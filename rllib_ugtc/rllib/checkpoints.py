"""An Algorithm's state as a checkpoint, through each of RLlib's and Tune's doors."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import pyarrow.fs
from ray import cloudpickle
from ray.tune import Checkpoint as TuneCheckpoint

from rllib_ugtc.agent.agent import Agent
from rllib_ugtc.envs.spaces import check_same_layout
from rllib_ugtc.errors import InputError
from rllib_ugtc.rllib.config import UGTCConfig
from rllib_ugtc.rllib.module import UGTCRLModule
from rllib_ugtc.runs import checkpoint, versions
from rllib_ugtc.runs.checkpoint import Checkpoint
from rllib_ugtc.runs.files import replacing, upload
from rllib_ugtc.runs.redaction import redacted, secrets_in
from rllib_ugtc.runs.trust import check_saved
from rllib_ugtc.settings.resolve import merged
from rllib_ugtc.settings.schema import Role, Settings, with_role

type Location = str | os.PathLike[str] | TuneCheckpoint


class Checkpointing:
    """Replaces RLlib's nested pickles. A subclass gives `snapshot` and `restore_snapshot`."""

    config: UGTCConfig
    module: UGTCRLModule
    CLASS_AND_CTOR_ARGS_FILE_NAME: str

    def snapshot(self) -> Checkpoint:
        raise NotImplementedError

    def restore_snapshot(self, saved: Checkpoint) -> None:
        raise NotImplementedError

    def get_state(self, *_: Any, **__: Any) -> dict[str, Any]:
        return vars(self.snapshot())

    def set_state(self, state: dict[str, Any]) -> None:
        self.restore_snapshot(Checkpoint(**state))

    def save_to_path(self, path: Any = None, *, filesystem: Any = None) -> str:
        """Write a checkpoint into a folder or under a URI, and return where."""
        path = os.fspath(path or tempfile.mkdtemp(prefix="checkpoint_"))
        if filesystem is not None or "://" in path:
            target, inside = (
                (filesystem, path) if filesystem else pyarrow.fs.FileSystem.from_uri(path)
            )
            with tempfile.TemporaryDirectory() as staging:
                folder = Path(self.save_to_path(staging))
                for file in filter(Path.is_file, folder.rglob("*")):
                    name = f"{inside.rstrip('/')}/{file.relative_to(folder).as_posix()}"
                    upload(target, name, file.read_bytes())
            return path
        folder = Path(path).expanduser().absolute()
        checkpoint.save(self.snapshot(), folder / checkpoint.ALONE)
        self.module.save_for_rllib(folder)
        # Stock `Algorithm.from_checkpoint` finds the class by these. We never read them.
        config = {k: v for k, v in self.config.to_dict().items() if k not in ("run_dir", "resume")}
        recipe = {"class": type(self), "ctor_args_and_kwargs": ((redacted(config),), {})}
        for name, content in {
            self.CLASS_AND_CTOR_ARGS_FILE_NAME: cloudpickle.dumps(recipe),
            "algorithm_state.pkl": cloudpickle.dumps({}),
            "rllib_checkpoint.json": b'{"type": "Algorithm", "checkpoint_version": "2.1"}',
        }.items():
            with replacing(folder / name) as draft:
                draft.write_bytes(content)
        return str(folder)

    def restore_from_path(self, path: Location, *, filesystem: Any = None) -> None:
        """Take a checkpoint's state. This Algorithm's own settings stay in force, but a run of
        format 1 keeps its values for later settings that were not given."""
        with _local(path, filesystem) as local:
            self.restore_snapshot(checkpoint.load(local, stream_replay=True))

    @classmethod
    def from_checkpoint(cls, path: Location, filesystem: Any = None, **settings: Any) -> Self:
        """Rebuild from a checkpoint or a run folder, with `settings` changed. Runs no pickle."""
        with _local(path, filesystem) as local:
            saved = checkpoint.load(local, stream_replay=True)
            check_saved(saved.settings, local, given=settings)
        for name in settings.keys() & {"env_config", "encoder_config"}:
            if "env" not in settings and any(secrets_in(own := getattr(saved.settings, name))):
                # Giving a secret again must not drop the entries beside it.
                settings |= merged({name: own}, {name: settings[name]})
        if isinstance(encoder := settings.get("encoder"), type) and saved.settings.encoder != "mlp":
            saved.settings = saved.settings.model_copy(
                update={"encoder": encoder}
            )  # it may have moved
        config = UGTCConfig.of(saved.settings, **settings)
        algorithm = cls(config)  # type: ignore[call-arg]
        try:
            algorithm.restore_snapshot(saved)
        except BaseException:
            algorithm.stop()  # type: ignore[attr-defined]
            raise
        return algorithm

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        self.save_to_path(checkpoint_dir)

    def load_checkpoint(self, checkpoint_dir: str) -> None:
        self.restore_from_path(checkpoint_dir)


def inheriting(config: UGTCConfig, saved: dict[str, Any]) -> UGTCConfig:
    """`config` or, to go on with a run of an earlier format, a copy with the values it keeps."""
    own, kept = config.settings.as_dict(), versions.inherited(saved, config.given)
    other = {name: value for name, value in kept.items() if own.get(name, value) != value}
    return config.copy(copy_frozen=False).update_from_dict(other) if other else config


def check_fit(saved: Checkpoint, settings: Settings, model: checkpoint.Arrays) -> None:
    """Refuse a checkpoint whose numbers would mean something else under these settings."""

    def form(settings: Settings, model: checkpoint.Arrays) -> dict[str, Any]:
        shapes = {name: array.shape for name, array in model.items()}
        envs = {"the replay's number of envs": settings.total_envs} if settings.replay else {}
        values = {name: getattr(settings, name) for name in with_role(Role.STRUCTURE)}
        named = redacted(settings.as_dict())  # a class is saved as its name, and no secret at all
        values |= {name: named[name] for name in ("encoder", "encoder_config")}
        return values | envs | shapes

    there, here = form(saved.settings, saved.arrays["model"]), form(settings, model)
    for name in there | here:
        if there.get(name) != here.get(name):
            raise InputError(
                f"the checkpoint does not fit: {name} is {there.get(name)} there and "
                f"{here.get(name)} here; use the env and the settings that it was trained with"
            )


def check_spaces(saved: Checkpoint, agent: Agent) -> None:
    check_same_layout(saved.observation_space, agent.observation_codec.description, "observation")
    check_same_layout(saved.action_space, agent.action_codec.description, "action")


def check_users_code(saved: Checkpoint, connectors: list[str], extensions: list[str]) -> None:
    """A policy means nothing behind other connectors. Training can go on without the rest."""
    if saved.connectors != connectors:
        there, here = (", ".join(names) or "none" for names in (saved.connectors, connectors))
        raise InputError(
            f"the checkpoint does not fit: its connectors are {there}, and here they are {here}; "
            "no checkpoint holds code, so go on from Python, with the connectors in the config"
        )
    if missing := [name for name in saved.extensions if name not in extensions]:
        logging.getLogger(__name__).warning(
            "the checkpoint was trained with %s, and this run goes on without", ", ".join(missing)
        )


def changed_settings(before: Settings, now: Settings) -> dict[str, tuple[Any, Any]]:
    old, new = redacted(before.as_dict()), redacted(now.as_dict())
    return {name: (old.get(name), new[name]) for name in new if old.get(name) != new[name]}


def warn_of_raised_rates(saved: Checkpoint, settings: Settings) -> None:
    """A schedule in percent stretches over a longer budget, and so goes back up."""
    if settings.steps <= saved.settings.steps:
        return
    steps = saved.progress["env_steps"]
    before = settings.model_copy(update={"steps": saved.settings.steps}).rates(steps)
    for name in ("lr", "critic_lr") if settings.parts.lt else ("lr",):
        if (old := getattr(before, name)) < (new := getattr(settings.rates(steps), name)):
            logging.getLogger(__name__).warning(
                "the longer budget raises the learning rate: %s goes from %.3g up to %.3g, as its "
                "schedule is in percent of steps; to stay there, set %s to %.3g",
                *(name, old, new, name, old),
            )


def usable_groups(saved: Checkpoint, settings: Settings) -> dict[str, checkpoint.Arrays]:
    """The saved episodes go on only in the same envs."""
    other = saved.settings.total_envs != settings.total_envs or any(
        name in with_role(Role.EPISODES) for name in changed_settings(saved.settings, settings)
    )
    return {name: group for name, group in saved.arrays.items() if not (other and name == "envs")}


@contextmanager
def _local(path: Location, filesystem: Any) -> Iterator[str | os.PathLike[str]]:
    if isinstance(path, str | os.PathLike):
        if filesystem is None and "://" not in os.fspath(path):
            yield path
            return
        path = TuneCheckpoint(os.fspath(path), filesystem)
    with path.as_directory() as folder:
        yield folder
