"""Plain descriptions of what `core` builds. Their fields are settings, with the defaults that the
schema shows."""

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


@dataclass(frozen=True, kw_only=True)
class QSpec:
    """What an off-policy model has besides."""

    stochastic: bool  # SAC's actor, or else TD3's
    num_q_networks: int = 2
    num_steps_sampled_before_learning_starts: int = 1000
    initial_alpha: float = 1.0
    exploration_noise: float = 0.1
    advantage_width: float = 0.3
    optimism: float = 0.0
    optimism_kl: float = 0.5


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    continuous_inputs: tuple[bool, ...]  # per input; one-hot and binary ones are not normalised
    action_size: int
    action_choices: tuple[int, ...]  # options in each action dimension; empty if continuous
    fcnet_hiddens: tuple[int, ...] = (64, 64)
    fcnet_activation: Activation = "tanh"
    log_std_init: float = 0.0
    use_sde: bool = False
    sde_sample_freq: int = 4
    normalize_observations: bool = True
    normalize_returns: bool = True
    gamma: float = 0.99
    lambda_: float = 0.95
    ugtc: GateSpec | None
    seed: int = 0
    q: QSpec | None = None
    observation_outliers: Outliers = "compress"
    # Gives an `Encoder`; each number stands for other initial weights.
    build_encoder: Callable[[int], Any] | None = None
    bounded_actions: bool = False  # whether the env clips continuous actions at ±1


@dataclass(frozen=True, kw_only=True)
class UpdateSpec:
    num_epochs: int = 10
    minibatch_size: int | None = 256
    optimizer: OptimizerName = "adam"
    grad_clip: float | None = 0.5
    vf_loss_coeff: float = 0.5
    normalize_advantages: bool = True
    seed: int = ModelSpec.seed
    chain: ChainSpec | None = None  # without one, the optimiser moves the critics too
    kept_samples: int = 0  # for value intervals
    total_envs: int = 1
    replay: ReplaySpec | None = None
    bfloat16: bool = True
    split_ensemble: bool = False
    target_kl: float | None = None
    steps: int | None = None  # the run's budget
    rollout_steps: int = 0


@dataclass(frozen=True, kw_only=True)
class ChainSpec:
    sampler: SamplerName = "sghmc"
    preconditioned: bool = True
    friction: float = 0.1
    inner_steps: int = 5
    minibatch_size: int | None = UpdateSpec.minibatch_size
    pseudo_population: int = 10_000
    prior_std: float = 1.0
    noise_scale: float | None = None
    noise_gain: float = 1.0
    importance_weight: WeightEstimator = "none"
    bfloat16: bool = UpdateSpec.bfloat16


@dataclass(frozen=True, kw_only=True)
class ReplaySpec:
    replay_capacity: int = 1_000_000
    updates_per_step: float = 1.0
    tau: float = 0.005
    policy_delay: int = 1
    target_noise: float = 0.2
    target_noise_clip: float = 0.5
    target_entropy: float | None = None
    advantage_weight: float = 0.003
    advantage_window: int = 16
    q_subset: int | None = None
    backup_sharpness: float = 0.0


@dataclass(frozen=True)
class Rates:
    """The scheduled settings, at one point of training."""

    lr: float
    clip_param: float | None
    entropy_coeff: float
    critic_lr: float = 0.0  # a chain's
