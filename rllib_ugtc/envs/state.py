"""An env's state in mid-episode, as plain data.

An env, a wrapper or a batch offers its own by `get_env_state()` and `set_env_state(state)`.
Gymnasium's are known here by their exact class, as a subclass may hold more.
"""

from typing import Any

import gymnasium as gym
from gymnasium import wrappers
from gymnasium.envs import classic_control, toy_text

_STATELESS = (
    wrappers.ClipAction,
    wrappers.ClipReward,
    wrappers.DtypeObservation,
    wrappers.FilterObservation,
    wrappers.FlattenObservation,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RescaleAction,
    wrappers.RescaleObservation,
    wrappers.ReshapeObservation,
)
_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    classic_control.AcrobotEnv: ("state",),
    classic_control.CartPoleEnv: ("state",),
    classic_control.Continuous_MountainCarEnv: ("state",),
    classic_control.MountainCarEnv: ("state",),
    classic_control.PendulumEnv: ("state",),
    toy_text.CliffWalkingEnv: ("s",),
    toy_text.FrozenLakeEnv: ("s",),
    toy_text.TaxiEnv: ("s", "fickle_step"),
    wrappers.TimeAwareObservation: ("timesteps",),
    wrappers.TimeLimit: ("_elapsed_steps",),
    **dict.fromkeys(_STATELESS, ()),
}


class NoStateError(Exception):
    """An env or one of its wrappers does not offer its state."""


def state_of(env: Any) -> dict[str, Any]:
    """The generator, and the state of each layer from the outermost wrapper in."""
    layers = []
    for layer in layers_of(env):
        if hasattr(type(layer), "get_env_state"):
            own = layer.get_env_state()
        elif type(layer) in _ATTRIBUTES:
            own = {name: getattr(layer, name) for name in _ATTRIBUTES[type(layer)]}
        else:
            raise NoStateError(type(layer).__name__)
        layers.append((type(layer).__name__, own))
    return {"layers": layers, "generator": env.unwrapped._np_random}


def put_state(env: Any, state: dict[str, Any]) -> None:
    """Bring an env that has just been reset to where `state_of` found one."""
    layers = layers_of(env)
    here, there = [type(layer).__name__ for layer in layers], [name for name, _ in state["layers"]]
    if here != there:
        raise ValueError(f"the saved env is {' around '.join(there)}, not {' around '.join(here)}")
    if state["generator"] is not None:  # in place, as the env may hold it under other names too
        env.unwrapped.np_random.bit_generator.state = state["generator"].bit_generator.state
    for layer, (_, own) in zip(layers, state["layers"], strict=True):
        if hasattr(type(layer), "get_env_state"):
            layer.set_env_state(own)
        else:
            vars(layer).update({name: own[name] for name in _ATTRIBUTES[type(layer)]})


def members_of(batch: Any) -> list[gym.Env]:
    """The single envs of a batch. One that steps them all as arrays has none."""
    members = getattr(batch, "envs", None)
    return [env for env in members if isinstance(env, gym.Env)] if isinstance(members, list) else []


def layers_of(env: Any) -> list[Any]:
    """From the outermost wrapper in."""
    wrapped = isinstance(env, gym.Wrapper | gym.vector.VectorWrapper)
    return [env, *layers_of(env.env)] if wrapped else [env]
