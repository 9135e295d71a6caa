"""A saved run as the commands open it: its agent and its env, with the code that they name."""

from collections.abc import Mapping
from typing import Any

from rllib_ugtc.agent.agent import Agent, load_agent
from rllib_ugtc.agent.encoders import encoder_class
from rllib_ugtc.envs.source import EnvSource
from rllib_ugtc.errors import InputError
from rllib_ugtc.runs import checkpoint
from rllib_ugtc.runs.redaction import check_secrets_given
from rllib_ugtc.runs.trust import Location, check_saved
from rllib_ugtc.settings.resolve import check_name, merged, resolve, setting_of

# What bears on playing a policy that is already trained.
CHANGEABLE = (
    "env",
    "env_config",
    "wrappers",
    "encoder_config",
    "seed",
    "evaluation_duration",
    "evaluation_explore",
    "evaluation_max_episode_steps",
)


class SavedRun:
    """`changes` are the user's own settings, and replace the saved ones."""

    def __init__(
        self, path: Location, changes: Mapping[str, Any] | None = None, *, best: bool = False
    ) -> None:
        changes = changes or {}
        self.path, self.best = path, best
        self.given = {setting_of(name) for name in changes}
        for name in sorted(self.given.difference(CHANGEABLE)):
            check_name(name)
            raise InputError(
                f"{name} has no bearing on a trained policy; --set takes {', '.join(CHANGEABLE)}"
            )
        saved = checkpoint.load(path, best=best, groups=["model"])
        self.longest_episode: int = max(saved.progress.get("lengths", ()), default=0)
        self.returns: list[float] = saved.progress.get("returns", [])  # training's latest
        self.settings = saved.settings
        if changes:
            self.settings = resolve(merged(saved.settings.as_dict(), changes), preset=False)
        self.on_training_env = all(
            getattr(self.settings, name) == getattr(saved.settings, name)
            for name in self.given & {"env", "env_config", "wrappers"}
        )

    def agent(self) -> Agent:
        settings = self.settings
        if settings.encoder == "mlp":
            return load_agent(self.path, best=self.best)
        check_saved(settings, self.path, given=("env", "wrappers"))
        check_secrets_given(settings, ("encoder_config",))
        kind, config = encoder_class(settings.encoder), settings.encoder_config
        return load_agent(self.path, best=self.best, encoder=kind, encoder_config=config)

    def env(self) -> EnvSource:
        check_saved(self.settings, self.path, given=self.given)
        check_secrets_given(self.settings, ("env_config", "wrappers"))
        return EnvSource.of(self.settings)
