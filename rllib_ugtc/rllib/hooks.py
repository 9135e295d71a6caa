"""Users' RLlib callbacks, given as classes or as functions."""

from typing import Any

from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.utils import force_list

RUNNER_HOOKS = (
    "on_environment_created",
    "on_episode_created",
    "on_episode_start",
    "on_episode_step",
    "on_episode_end",
    "on_sample_end",
)
HOOKS = (
    "on_algorithm_init",
    "on_train_result",
    "on_evaluate_start",
    "on_evaluate_end",
    "on_checkpoint_loaded",
    *RUNNER_HOOKS,
)


def hooks_set(config: Any) -> list[str]:
    """The hooks that a config's callbacks define, supported or not."""
    makers = force_list(config.callbacks_class)
    classes = [maker if isinstance(maker, type) else type(maker()) for maker in makers]
    return [
        hook
        for hook, stock in vars(RLlibCallback).items()
        if hook.startswith("on_")
        if getattr(config, f"callbacks_{hook}", None)
        or any(getattr(kind, hook, stock) is not stock for kind in classes)
    ]


class Hooks:
    """Calls a hook by name, with the arguments that all of this caller's hooks take."""

    def __init__(self, config: Any, **common: Any) -> None:
        self.config, self.common = config, common
        self.objects = [maker() for maker in force_list(config.callbacks_class)]

    def __call__(self, hook: str, **arguments: Any) -> None:
        functions = getattr(self.config, f"callbacks_{hook}")
        make_callback(hook, self.objects, functions, kwargs=self.common | arguments)
