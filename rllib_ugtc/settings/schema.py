"""Every setting, declared once: type, default, range, help, and the methods it belongs to."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from rllib_ugtc.core.specs import (
    Activation,
    ChainSpec,
    GateMode,
    GateSpec,
    OptimizerName,
    Rates,
    SamplerName,
    WeightEstimator,
    pick,
)
from rllib_ugtc.settings.kinds import Float, Int, Schedule, Widths, value_at
from rllib_ugtc.settings.method import Method
from rllib_ugtc.settings.reading import plain

MAX_ROLLOUT = 50_000_000

Count = Annotated[Int, Field(ge=1)]
Share = Annotated[Float, Field(ge=0, le=1)]
Positive = Annotated[Float, Field(gt=0)]
NonNegative = Annotated[Float, Field(ge=0)]


def setting(default: Any, group: str, help_: str, only: str = "", **limits: Any) -> Any:
    """`only` lists the traits, as in `Method.traits`, that a method needs to have this setting."""
    extra: dict[str, Any] = {"group": group, "only": only.split()}
    return Field(default, description=help_, json_schema_extra=extra, **limits)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    # fmt: off
    method: str = setting("ugtc-ppo", "Run", "The method")
    env: str = setting("", "Run", "A Gymnasium id, or module:Id")
    env_config: dict[str, Any] = setting({}, "Run", "Keyword arguments for the env")
    seed: Int = setting(0, "Run", "Every random stream follows from it", ge=0)
    steps: Count = setting(500_000, "Run", "The budget of env steps; rounded up to whole rollouts")

    num_envs_per_env_runner: Int = setting(16, "Sampling", "Envs that each runner steps together", ge=1, le=65_536)
    rollout_fragment_length: Count = setting(128, "Sampling", "Steps of each env in one rollout")
    num_env_runners: Int = setting(0, "Sampling", "Remote runners; with 0, this process samples", ge=0, le=10_000)
    overlap_sampling: bool = setting(False, "Sampling", "Remote runners sample the next rollout, with weights one update old, while the learner works")
    sample_timeout_s: Positive = setting(300.0, "Sampling", "Time after which a rollout counts as hung")

    gamma: Share = setting(0.99, "Learning", "Discount")
    lambda_: Share = setting(0.95, "Learning", "GAE's λ", "gae")
    lr: Schedule = setting(((0, 1e-3), ("100%", 1e-4)), "Learning", "Step size")
    optimizer: OptimizerName = setting("adam", "Learning", "The optimiser")
    num_epochs: Count = setting(10, "Learning", "Passes over each rollout")
    minibatch_size: Count | None = setting(256, "Learning", "Steps in one gradient step; null for the whole rollout")
    clip_param: Schedule | None = setting(0.2, "Learning", "PPO's limit on the change in an action's probability")
    entropy_coeff: Schedule = setting(0.0, "Learning", "Weight of the entropy bonus")
    vf_loss_coeff: NonNegative = setting(0.5, "Learning", "Weight of each critic's mean squared error", "optimized")
    grad_clip: Positive | None = setting(0.5, "Learning", "Largest norm of the gradient")
    normalize_advantages: bool = setting(True, "Learning", "Standardise advantages over each rollout")
    normalize_observations: bool = setting(True, "Learning", "Standardise Box observations by running statistics")
    normalize_returns: bool = setting(True, "Learning", "Critics predict returns standardised by running statistics")

    fcnet_hiddens: Widths = setting((64, 64), "Networks", "Hidden layers of the actor, and of a bare backbone's critic")
    fcnet_activation: Activation = setting("tanh", "Networks", "Activation of all networks")
    log_std_init: Float = setting(0.0, "Networks", "Initial log width of Box actions' noise, the bounds being ±1", ge=-20, le=5)
    use_sde: bool = setting(False, "Networks", "State-dependent exploration (gSDE) for Box actions; start log_std_init near -2")
    sde_sample_freq: Count = setting(4, "Networks", "Steps between draws of gSDE's noise")

    lambda_fast: Share = setting(GateSpec.lambda_fast, "UGTC", "λ of the fast critic", "ugtc")
    lambda_slow: Share = setting(GateSpec.lambda_slow, "UGTC", "λ of the slow ensemble", "ugtc")
    ensemble_size: Int = setting(GateSpec.ensemble_size, "UGTC", "Slow critics (M)", "ugtc", ge=2, le=64)
    ugtc_hiddens: Widths = setting(GateSpec.ugtc_hiddens, "UGTC", "Hidden layers of each critic", "ugtc")
    gate_sharpness: NonNegative = setting(GateSpec.gate_sharpness, "UGTC", "Slope of the gate (β)", "ugtc")
    gate_momentum: Share = setting(GateSpec.gate_momentum, "UGTC", "Memory of the typical disagreement, per iteration (α)", "ugtc")
    gate: GateMode = setting(GateSpec.gate, "UGTC", "The gate, or one of its controls", "ugtc")
    gate_constant: Share = setting(GateSpec.gate_constant, "UGTC", "The gate's value when it is constant", "ugtc")

    sampler: SamplerName = setting("sghmc", "Latent Trajectory", "The critic's dynamics", "lt")
    preconditioned: bool = setting(True, "Latent Trajectory", "Give each parameter its own step size; false takes the paper's step", "lt")
    critic_lr: Schedule = setting(5e-3, "Latent Trajectory", "The chain's largest step; without preconditioning, the paper's ε", "lt")
    friction: Float = setting(0.1, "Latent Trajectory", "The share of its momentum that SGHMC loses in a step", "lt", gt=0, le=1)
    inner_steps: Count = setting(5, "Latent Trajectory", "The chain's passes over each rollout, in minibatches", "lt")
    pseudo_population: Count = setting(10_000, "Latent Trajectory", "The number of returns (N) whose posterior is sampled", "lt")
    prior_std: Positive = setting(1.0, "Latent Trajectory", "Width of the Gaussian prior on the critic's parameters", "lt")
    noise_scale: Positive | None = setting(None, "Latent Trajectory", "The returns' noise (σ), in the critic's units; null estimates it", "lt")
    noise_gain: NonNegative = setting(1.0, "Latent Trajectory", "Factor on the injected noise; only 1 samples the posterior", "lt")
    importance_weight: WeightEstimator = setting("none", "Latent Trajectory", "How the weight's denominator is estimated; none is w = 1", "lt")
    pool_size: Int = setting(64, "Latent Trajectory", "Critic samples kept for value intervals", ge=8, le=1024)
    value_intervals: bool = setting(False, "Latent Trajectory", "Keep an optimiser's critics for value intervals too, as a baseline", "optimized")

    evaluation_interval: Annotated[Int, Field(ge=0)] | Literal["auto"] | None = setting("auto", "Evaluation", "Iterations between evaluations; auto is ten a run if it has a folder; null or 0 is none")
    evaluation_duration: Count = setting(10, "Evaluation", "Episodes in one evaluation")
    evaluation_max_episode_steps: Count = setting(10_000, "Evaluation", "Where evaluation cuts episodes of an env that declares no time limit")

    checkpoint_seconds: Positive = setting(120.0, "Checkpoints", "Time between checkpoints")
    checkpoints_kept: Count = setting(3, "Checkpoints", "How many of the newest are kept, besides the best")

    num_threads: Int = setting(1, "Resources", "torch threads in each process", ge=1, le=1024)
    num_cpus_per_env_runner: NonNegative = setting(1.0, "Resources", "CPUs that Ray reserves for a remote runner")
    num_learners: Int = setting(0, "Resources", "Remote learners; with 0, this process learns", ge=0, le=1024)
    num_cpus_per_learner: NonNegative = setting(1.0, "Resources", "CPUs that Ray reserves for a learner")
    num_gpus_per_learner: Share = setting(0.0, "Resources", "The share of a GPU that each learner takes")
    # fmt: on

    @model_validator(mode="after")
    def _consistent(self) -> "Settings":
        if self.rollout_steps > MAX_ROLLOUT:
            raise ValueError(
                f"rollout_fragment_length={self.rollout_fragment_length} makes a rollout of "
                f"{self.rollout_steps:,} steps, and the limit is {MAX_ROLLOUT:,}; lower it"
            )
        if (self.minibatch_size or 0) > self.rollout_steps:
            raise ValueError(
                f"minibatch_size={self.minibatch_size} exceeds the rollout of {self.rollout_steps} "
                "steps; lower it or raise rollout_fragment_length"
            )
        if (self.minibatch_size or self.rollout_steps) < self.num_learners:
            raise ValueError(
                f"num_learners={self.num_learners} exceeds the steps in a minibatch; "
                "lower it or raise minibatch_size"
            )
        if self.overlap_sampling and not self.num_env_runners:
            raise ValueError("overlap_sampling=true needs remote runners; raise num_env_runners")
        if isinstance(self.lr, dict) and isinstance(self.critic_lr, dict):
            alpha, beta = self.critic_lr["power"], self.lr["power"]
            if not 0 < beta <= alpha <= min(1, 2 * beta):
                raise ValueError(
                    f"critic_lr={self.critic_lr} has power α={alpha:g} and lr has β={beta:g}; "
                    "convergence needs 0 < β ≤ α ≤ min(1, 2β)"
                )
        if not self.preconditioned and "critic_lr" not in self.model_fields_set:
            raise ValueError(
                "preconditioned=false has no step size that suits every task; set critic_lr, "
                "starting near 1e-5"
            )
        return self

    @property
    def parts(self) -> Method:
        return Method.parse(self.method)

    @property
    def chain(self) -> ChainSpec | None:
        return pick(ChainSpec, self) if self.parts.lt else None

    @property
    def kept_samples(self) -> int:
        return self.pool_size if self.parts.lt or self.value_intervals else 0

    @property
    def total_envs(self) -> int:
        return self.num_envs_per_env_runner * max(self.num_env_runners, 1)

    @property
    def rollout_steps(self) -> int:
        """Env steps in one iteration, over all runners."""
        return self.total_envs * self.rollout_fragment_length

    @property
    def iterations(self) -> int:
        return -(-self.steps // self.rollout_steps)

    def rates(self, env_steps: int) -> Rates:
        now = env_steps, self.steps, env_steps // self.rollout_steps
        return Rates(
            lr=value_at(self.lr, *now),
            clip_param=None if self.clip_param is None else value_at(self.clip_param, *now),
            entropy_coeff=value_at(self.entropy_coeff, *now),
            critic_lr=value_at(self.critic_lr, *now),
        )

    def as_dict(self) -> dict[str, Any]:
        """This method's settings, as data that YAML can hold."""
        return {name: plain(value) for name, value in self if applies(name, self.parts)}


def declared(name: str) -> dict[str, Any]:
    extra = Settings.model_fields[name].json_schema_extra
    assert isinstance(extra, dict)
    return extra


def applies(name: str, method: Method) -> bool:
    return method.traits.issuperset(declared(name)["only"])
