"""What is timed, and the ratios wanted."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple


class Target(NamedTuple):
    bar: float
    goal: float


Targets = dict[tuple[str, str], Target]  # by our contestant and its rival

_PPO_TARGETS: Targets = {
    ("ppo", "sb3-ppo"): Target(2.5, 3.5),
    ("ugtc-ppo", "sb3-ppo"): Target(2, 3),
    ("ugtc-ppo", "rllib-ppo"): Target(4, 6),
    ("ppo", "sbx-ppo"): Target(1.7, 2.5),
}


@dataclass(frozen=True)
class Workload:
    """A task and the settings that every contestant gets. `targets` says who takes part."""

    env: str
    envs: int
    length: int  # steps of each env in one iteration
    minibatch: int
    epochs: float  # off-policy, the updates for each env step
    iterations: int = 1  # the fewest that are timed
    targets: Targets = field(default_factory=dict)
    seconds: float = 0.0  # the least time that they take
    random_steps: int = 0  # off-policy, before the first update
    hiddens: tuple[int, ...] = (64, 64)
    activation: str = "tanh"
    encoder: bool = False  # whether both sides put benchmarks/extractor.py first
    lr: float = 3e-4
    gamma: float = 0.99
    lambda_: float = 0.95
    clip: float = 0.2
    grad_clip: float = 0.5
    value_weight: float = 0.5
    tau: float = 0.005
    replay_capacity: int = 100_000
    exploration_noise: float = 0.1

    @property
    def batch(self) -> int:
        return self.envs * self.length

    def entrants(self, chosen: Collection[str] | None = None) -> list[str]:
        """The contestants that have a target here, or those of them that are `chosen`."""
        names = dict.fromkeys(name for side in zip(*self.targets, strict=True) for name in side)
        return [name for name in names if chosen is None or name in chosen]


def _hopper(backbone: str) -> Workload:
    return Workload(
        "HopperBulletEnv-v0",
        envs=1,
        length=16,
        minibatch=256,
        epochs=1,
        iterations=1,
        seconds=3.0,
        random_steps=256,
        hiddens=(256, 256),
        activation="relu",
        targets={
            (backbone, f"sb3-{backbone}"): Target(2, 4),
            (f"ugtc-{backbone}", f"sb3-{backbone}"): Target(1.5, 3),
            (backbone, f"sbx-{backbone}"): Target(1, 2),
        },
    )


WORKLOADS = {
    "cartpole": Workload(
        "CartPole-v1",
        envs=16,
        length=128,
        minibatch=256,
        epochs=4,
        seconds=1.0,
        targets=_PPO_TARGETS,
    ),
    "cartpole-a2c": Workload(
        "CartPole-v1",
        envs=16,
        length=128,
        minibatch=2048,
        epochs=1,
        seconds=1.0,
        targets={("a2c", "sb3-a2c"): Target(2.5, 3.5)},
    ),
    "encoder": Workload(
        "CartPole-v1",
        envs=16,
        length=128,
        minibatch=256,
        epochs=4,
        seconds=1.0,
        encoder=True,
        targets={("ppo", "sb3-ppo"): Target(2, 3.5), ("ugtc-ppo", "sb3-ppo"): Target(2, 3.5)},
    ),
    "walker": Workload(
        "Walker2DBulletEnv-v0",
        envs=16,
        length=256,
        minibatch=256,
        epochs=10,
        iterations=2,
        # Bare physics caps this task near 3.6 times Stable-Baselines3.
        targets={
            ("ppo", "sb3-ppo"): Target(2.5, 3),
            ("ugtc-ppo", "sb3-ppo"): Target(2, 2.7),
            ("ugtc-ppo", "rllib-ppo"): Target(3.5, 4.5),
            ("ppo", "sbx-ppo"): Target(1.7, 2.5),
            ("lt-ppo", "ppo"): Target(0.7, 0.85),
        },
    ),
    "walker-zoo": Workload(
        "Walker2DBulletEnv-v0",
        envs=16,
        length=512,
        minibatch=128,
        epochs=20,
        iterations=1,
        hiddens=(256, 256),
        activation="relu",
        lr=3e-5,
        lambda_=0.9,
        clip=0.4,
        targets=_PPO_TARGETS | {("ppo", "sb3-ppo"): Target(2, 3.5)},
    ),
    "hopper-sac": _hopper("sac"),
    "hopper-td3": _hopper("td3"),
}
