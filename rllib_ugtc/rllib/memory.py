"""Refuses, before training starts, what would not fit in memory."""

from collections.abc import Iterator
from typing import NamedTuple

import psutil
import torch

from rllib_ugtc.core.data.replay import row_width
from rllib_ugtc.core.models.policy import Policy
from rllib_ugtc.errors import InputError
from rllib_ugtc.settings.schema import Settings

# An update holds a rollout's observations several times: raw, for the statistics, and standardised.
BYTES_PER_FEATURE, BYTES_PER_STEP = 28, 128


class _Need(NamedTuple):
    setting: str
    units: int  # of the setting
    each: int  # bytes


def _needs(settings: Settings, model: Policy) -> Iterator[_Need]:
    step = BYTES_PER_FEATURE * model.features + BYTES_PER_STEP
    yield _Need(
        "rollout_fragment_length", settings.rollout_fragment_length, step * settings.total_envs
    )
    if settings.replay:
        held = min(settings.replay_capacity, settings.iterations * settings.rollout_steps)
        yield _Need("replay_capacity", held, 4 * row_width(model.features, model.spec.action_size))
    if settings.kept_samples:
        critics, encoder = model.value_networks()[0], model.value_encoder
        sample = sum(p.nbytes for p in critics.parameters()) // critics.members
        sample += sum(tensor.nbytes for tensor in encoder.changing().values()) if encoder else 0
        yield _Need("pool_size", settings.kept_samples, 2 * sample)  # a checkpoint copies it


def check_memory(settings: Settings, model: Policy, device: torch.device) -> None:
    free = (
        torch.cuda.mem_get_info(device)[0]
        if device.type == "cuda"
        else psutil.virtual_memory().available
    )
    needs = list(_needs(settings, model))
    if sum(need.units * need.each for need in needs) > free:
        name, count, each = max(needs, key=lambda need: need.units * need.each)
        fitting = free // each // 2
        mend = (
            f"lower it to {fitting:,} or less" if fitting else "use fewer envs or smaller networks"
        )
        raise InputError(
            f"{name}={getattr(settings, name):,} needs {count * each / 2**30:,.1f} GiB, and "
            f"{free / 2**30:,.1f} GiB are free for all; {mend}"
        )
