"""Plain descriptions of what `core` builds. Their fields carry the names of the settings."""

from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields
from typing import Any, Literal, get_args

Activation = Literal["tanh", "relu", "elu"]
GateMode = Literal["uncertainty", "constant", "shuffled", "inverted"]
OptimizerName = Literal["adam", "rmsprop", "sgd"]
Outliers = Literal["compress", "clip"]
SamplerName = Literal["sghmc", "sgld"]
WeightEstimator = Literal["none", "monte_carlo", "kernel"]


def pick[Spec](spec: type[Spec], source: object, **given: Any) -> Spec:
    """Fill a spec from the attributes of the same names on `source`, but for those `given`.

    A field with a default keeps it where `source` has no such attribute.
    """
    names = [
        field.name
        for field in fields(spec)  # type: ignore[arg-type]
        if field.name not in given and (field.default is MISSING or hasattr(source, field.name))
    ]
    return spec(**{name: getattr(source, name) for name in names}, **given)


@dataclass(frozen=True)
class GateSpec:
    """UGTC's estimator. The defaults are the paper's."""

    lambda_fast: float = 0.80
    lambda_slow: float = 0.99
    ensemble_size: int = 3
    gate_sharpness: float = 5.0
    gate_momentum: float = 0.99
    gate: GateMode = "uncertainty"
    gate_constant: float = 0.5
    ugtc_hiddens: tuple[int, ...] = (64, 64)

    def __post_init__(self) -> None:
        for name in ("lambda_fast", "lambda_slow", "gate_momentum", "gate_constant"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name}={getattr(self, name)} must lie from 0 to 1")
        if self.ensemble_size < 2:
            raise ValueError(f"ensemble_size={self.ensemble_size} cannot disagree; give 2 or more")
        if self.gate not in get_args(GateMode):
            raise ValueError(f"gate={self.gate!r} must be one of {get_args(GateMode)}")


@dataclass(frozen=True)
class QSpec:
    """What an off-policy model has besides."""

    stochastic: bool  # SAC's actor, or else TD3's
    num_q_networks: int
    num_steps_sampled_before_learning_starts: int
    initial_alpha: float
    exploration_noise: float
    advantage_width: float
    optimism: float
    optimism_kl: float


@dataclass(frozen=True)
class ModelSpec:
    continuous_inputs: tuple[bool, ...]  # per input; one-hot and binary ones are not normalised
    action_size: int
    action_choices: tuple[int, ...]  # options in each action dimension; empty if continuous
    fcnet_hiddens: tuple[int, ...]
    fcnet_activation: Activation
    log_std_init: float
    use_sde: bool
    sde_sample_freq: int
    normalize_observations: bool
    normalize_returns: bool
    gamma: float
    lambda_: float
    ugtc: GateSpec | None
    seed: int
    q: QSpec | None = None
    observation_outliers: Outliers = "compress"
    # Gives an `Encoder`; each number stands for other initial weights.
    build_encoder: Callable[[int], Any] | None = None


@dataclass(frozen=True)
class ChainSpec:
    sampler: SamplerName
    preconditioned: bool
    friction: float
    inner_steps: int
    minibatch_size: int | None
    pseudo_population: int
    prior_std: float
    noise_scale: float | None
    noise_gain: float
    importance_weight: WeightEstimator
    bfloat16: bool = False


@dataclass(frozen=True)
class ReplaySpec:
    replay_capacity: int
    updates_per_step: float
    tau: float
    policy_delay: int
    target_noise: float
    target_noise_clip: float
    target_entropy: float | None
    advantage_weight: float
    advantage_window: int
    q_subset: int | None
    backup_sharpness: float


@dataclass(frozen=True)
class UpdateSpec:
    num_epochs: int
    minibatch_size: int | None
    optimizer: OptimizerName
    grad_clip: float | None
    vf_loss_coeff: float
    normalize_advantages: bool
    seed: int
    chain: ChainSpec | None = None  # without one, the optimiser moves the critics too
    kept_samples: int = 0  # for value intervals
    total_envs: int = 1
    replay: ReplaySpec | None = None
    bfloat16: bool = False
    split_ensemble: bool = False
    target_kl: float | None = None
    steps: int | None = None  # the run's budget
    rollout_steps: int = 0


@dataclass(frozen=True)
class Rates:
    """The scheduled settings, at one point of training."""

    lr: float
    clip_param: float | None
    entropy_coeff: float
    critic_lr: float = 0.0  # a chain's
