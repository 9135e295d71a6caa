"""Every setting, declared once: type, default, range, help, and the methods it belongs to."""

from enum import StrEnum, auto
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from rllib_ugtc.core.specs import (
    Activation,
    ChainSpec,
    GateMode,
    GateSpec,
    ModelSpec,
    OptimizerName,
    Outliers,
    QSpec,
    Rates,
    ReplaySpec,
    SamplerName,
    UpdateSpec,
    WeightEstimator,
    pick,
)
from rllib_ugtc.settings.kinds import (
    Arguments,
    Encoder,
    Float,
    Int,
    Schedule,
    Widths,
    Wrappers,
    class_name,
    value_at,
    wrapper_parts,
)
from rllib_ugtc.settings.method import METHODS, Method
from rllib_ugtc.settings.reading import parse_yaml, plain

MAX_ROLLOUT = 50_000_000
MAX_REPLAY_BATCH = 1_000_000

Count = Annotated[Int, Field(ge=1)]
Share = Annotated[Float, Field(ge=0, le=1)]
Positive = Annotated[Float, Field(gt=0)]
NonNegative = Annotated[Float, Field(ge=0)]


class Role(StrEnum):
    """What a change of a setting means."""

    STRUCTURE = auto()  # a checkpoint's numbers mean something else
    EPISODES = auto()  # the envs play other episodes
    MUTABLE = auto()  # population-based training may make it
    INCIDENTAL = auto()  # it does not bear on what is learned


def setting(
    default: Any,
    group: str,
    help_: str,
    only: str = "",
    role: Role | None = None,
    needs: str = "",
    **limits: Any,
) -> Any:
    """`only` lists the traits, as in `Method.traits`, that a method needs to have this setting.

    `needs` says when it has an effect, as `other=value` or `other!=value`, with the value in YAML.
    """
    extra: dict[str, Any] = {"group": group, "only": only.split(), "role": role, "needs": needs}
    return Field(default, description=help_, json_schema_extra=extra, **limits)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    # fmt: off
    method: str = setting("ppo", "Run", "The method", role=Role.STRUCTURE)
    env: str = setting("", "Run", "A Gymnasium id, module:Id, module:Class or module:function", role=Role.EPISODES)
    env_config: Arguments = setting({}, "Run", "Keyword arguments for the env", role=Role.EPISODES)
    wrappers: Wrappers = setting((), "Run", "Gymnasium wrappers, innermost first: each module:Class, or {module:Class: {arguments}}", role=Role.EPISODES)
    seed: Int = setting(ModelSpec.seed, "Run", "Every random stream follows from it", ge=0, role=Role.EPISODES)
    steps: Count = setting(500_000, "Run", "The budget of env steps; rounded up to whole rollouts")

    num_envs_per_env_runner: Int = setting(16, "Sampling", "Envs that each runner steps together", ge=1, le=65_536, role=Role.EPISODES)
    rollout_fragment_length: Count = setting(128, "Sampling", "Steps of each env in one rollout")
    num_env_runners: Int = setting(0, "Sampling", "Remote runners; with 0, this process samples", ge=0, le=10_000)
    overlap_sampling: bool = setting(False, "Sampling", "Remote runners sample the next rollout, with weights one update old, while the learner works")
    sample_timeout_s: Positive = setting(300.0, "Sampling", "Time after which a rollout counts as hung", role=Role.INCIDENTAL)

    gamma: Share = setting(ModelSpec.gamma, "Learning", "Discount", role=Role.MUTABLE)
    lambda_: Share = setting(ModelSpec.lambda_, "Learning", "GAE's λ", "gae on_policy", role=Role.MUTABLE)
    lr: Schedule = setting(((0, 1e-3), ("100%", 1e-4)), "Learning", "Step size", role=Role.MUTABLE)
    optimizer: OptimizerName = setting(UpdateSpec.optimizer, "Learning", "The optimiser")
    num_epochs: Count = setting(UpdateSpec.num_epochs, "Learning", "Passes over each rollout", "on_policy", role=Role.MUTABLE)
    minibatch_size: Count | None = setting(UpdateSpec.minibatch_size, "Learning", "Steps in one gradient step; on-policy, null is the whole rollout", role=Role.MUTABLE)
    clip_param: Schedule | None = setting(0.2, "Learning", "PPO's limit on the change in an action's probability", "on_policy", role=Role.MUTABLE)
    target_kl: Positive | None = setting(UpdateSpec.target_kl, "Learning", "The policy's largest move in one update is 1.5 times this KL divergence; the step size adapts to it. null turns that off", "on_policy", role=Role.MUTABLE)
    entropy_coeff: Schedule = setting(0.0, "Learning", "Weight of the entropy bonus", "on_policy", role=Role.MUTABLE)
    vf_loss_coeff: NonNegative = setting(UpdateSpec.vf_loss_coeff, "Learning", "Weight of each critic's mean squared error", "optimized on_policy", role=Role.MUTABLE)
    grad_clip: Positive | None = setting(UpdateSpec.grad_clip, "Learning", "Largest norm of the gradient", role=Role.MUTABLE)
    normalize_advantages: bool = setting(UpdateSpec.normalize_advantages, "Learning", "Standardise advantages over each rollout", "on_policy")
    normalize_observations: bool = setting(ModelSpec.normalize_observations, "Learning", "Standardise Box observations by running statistics", role=Role.STRUCTURE)
    observation_outliers: Outliers = setting(ModelSpec.observation_outliers, "Learning", "What becomes of standardised observations far from the mean; clip erases differences beyond ±10", role=Role.STRUCTURE, needs="normalize_observations=true")
    normalize_returns: bool = setting(ModelSpec.normalize_returns, "Learning", "Critics predict standardised returns; off-policy, in units of the rewards' running size", role=Role.STRUCTURE)

    encoder: Encoder = setting("mlp", "Networks", "A torch module ahead of the hidden layers, as module:Class; mlp is none", role=Role.STRUCTURE)
    encoder_config: Arguments = setting({}, "Networks", "Keyword arguments for the encoder", role=Role.STRUCTURE)
    fcnet_hiddens: Widths = setting(ModelSpec.fcnet_hiddens, "Networks", "Hidden layers of the actor, of Q networks, and of the critic but for UGTC's", role=Role.STRUCTURE)
    fcnet_activation: Activation = setting(ModelSpec.fcnet_activation, "Networks", "Activation of all networks", role=Role.STRUCTURE)
    log_std_init: Float = setting(ModelSpec.log_std_init, "Networks", "Initial log width of Box actions' noise, the bounds being ±1", "on_policy", ge=-20, le=5)
    use_sde: bool = setting(ModelSpec.use_sde, "Networks", "State-dependent exploration (gSDE) for Box actions; start log_std_init near -2", "on_policy", role=Role.STRUCTURE)
    sde_sample_freq: Count = setting(ModelSpec.sde_sample_freq, "Networks", "Steps between draws of gSDE's noise", "on_policy", needs="use_sde=true")

    replay_capacity: Count = setting(ReplaySpec.replay_capacity, "Off-policy", "Transitions that the replay holds", "off_policy")
    num_steps_sampled_before_learning_starts: Int = setting(QSpec.num_steps_sampled_before_learning_starts, "Off-policy", "Env steps of uniform actions before the first update", "off_policy", ge=0)
    updates_per_step: Positive = setting(ReplaySpec.updates_per_step, "Off-policy", "Gradient steps for each env step, however many envs there are", "off_policy")
    tau: Float = setting(ReplaySpec.tau, "Off-policy", "The share of the way that target networks move in a step", "off_policy", gt=0, le=1, role=Role.MUTABLE)
    num_q_networks: Int = setting(QSpec.num_q_networks, "Off-policy", "Q networks; the lowest is the target", "off_policy", ge=1, le=64, role=Role.STRUCTURE)
    initial_alpha: Positive = setting(QSpec.initial_alpha, "Off-policy", "The first weight of SAC's entropy bonus", "stochastic")
    target_entropy: Float | None = setting(ReplaySpec.target_entropy, "Off-policy", "The entropy that SAC tunes its weight for; null is minus the number of actions", "stochastic")
    policy_delay: Count = setting(ReplaySpec.policy_delay, "Off-policy", "Q steps for each step of the actor and the targets", "deterministic")
    exploration_noise: NonNegative = setting(QSpec.exploration_noise, "Off-policy", "Width of the noise on actions, the bounds being ±1", "deterministic")
    target_noise: NonNegative = setting(ReplaySpec.target_noise, "Off-policy", "Width of the noise that smooths the target's action", "deterministic")
    target_noise_clip: NonNegative = setting(ReplaySpec.target_noise_clip, "Off-policy", "Limit on that noise", "deterministic", needs="target_noise!=0")
    advantage_weight: NonNegative = setting(ReplaySpec.advantage_weight, "Off-policy", "Weight (η) of UGTC's pull toward stored actions, in units of the mean size of Q", "off_policy ugtc")
    advantage_window: Int = setting(ReplaySpec.advantage_window, "Off-policy", "Steps in a replay window", "off_policy ugtc", ge=1, le=4096)
    advantage_width: Positive = setting(QSpec.advantage_width, "Off-policy", "Width of the Gaussian that stands for a deterministic actor in that pull", "deterministic ugtc", needs="advantage_weight!=0")
    q_subset: Count | None = setting(ReplaySpec.q_subset, "Off-policy", "The target is the lowest of this many chains, drawn at random (REDQ); null is all", "off_policy lt")
    optimism: NonNegative = setting(QSpec.optimism, "Off-policy", "Explore toward Q's mean plus this many deviations (OAC); 0 is off", "off_policy lt")
    optimism_kl: Positive = setting(QSpec.optimism_kl, "Off-policy", "How far, as a KL divergence, optimism moves the exploring policy", "off_policy lt", needs="optimism!=0")
    backup_sharpness: NonNegative = setting(ReplaySpec.backup_sharpness, "Off-policy", "How sharply uncertain targets are weighted down (SUNRISE); 0 is off", "off_policy lt")

    lambda_fast: Share = setting(GateSpec.lambda_fast, "UGTC", "λ of the fast critic", "ugtc", role=Role.MUTABLE)
    lambda_slow: Share = setting(GateSpec.lambda_slow, "UGTC", "λ of the slow ensemble", "ugtc", role=Role.MUTABLE)
    ensemble_size: Int = setting(GateSpec.ensemble_size, "UGTC", "Slow critics (M)", "ugtc", ge=2, le=64, role=Role.STRUCTURE)
    ugtc_hiddens: Widths = setting(GateSpec.ugtc_hiddens, "UGTC", "Hidden layers of each critic", "ugtc", role=Role.STRUCTURE)
    gate_sharpness: NonNegative = setting(GateSpec.gate_sharpness, "UGTC", "Slope of the gate (β)", "ugtc", role=Role.MUTABLE, needs="gate!=constant")
    gate_momentum: Share = setting(GateSpec.gate_momentum, "UGTC", "Memory of the typical disagreement, per iteration (α)", "ugtc", role=Role.MUTABLE, needs="gate!=constant")
    split_ensemble: bool = setting(UpdateSpec.split_ensemble, "UGTC", "Train each slow critic on its own share of each rollout", "ugtc optimized on_policy")
    gate: GateMode = setting(GateSpec.gate, "UGTC", "The gate, or one of its controls", "ugtc")
    gate_constant: Share = setting(GateSpec.gate_constant, "UGTC", "The gate's value when it is constant", "ugtc", role=Role.MUTABLE)

    sampler: SamplerName = setting(ChainSpec.sampler, "Latent Trajectory", "The critic's dynamics", "lt")
    preconditioned: bool = setting(ChainSpec.preconditioned, "Latent Trajectory", "Give each parameter its own step size; false takes the paper's step", "lt")
    critic_lr: Schedule = setting(5e-3, "Latent Trajectory", "The chain's largest step; without preconditioning, the paper's ε", "lt", role=Role.MUTABLE)
    friction: Float = setting(ChainSpec.friction, "Latent Trajectory", "The share of its momentum that SGHMC loses in a step", "lt", gt=0, le=1, needs="sampler=sghmc")
    inner_steps: Count = setting(ChainSpec.inner_steps, "Latent Trajectory", "The chain's passes over each rollout, or over each replay batch, in minibatches", "lt", role=Role.MUTABLE)
    pseudo_population: Count = setting(ChainSpec.pseudo_population, "Latent Trajectory", "The number of returns (N) whose posterior is sampled", "lt")
    prior_std: Positive = setting(ChainSpec.prior_std, "Latent Trajectory", "Width of the Gaussian prior on the critic's parameters", "lt")
    noise_scale: Positive | None = setting(ChainSpec.noise_scale, "Latent Trajectory", "The returns' noise (σ), in the critic's units; null estimates it", "lt")
    noise_gain: NonNegative = setting(ChainSpec.noise_gain, "Latent Trajectory", "Factor on the injected noise; only 1 samples the posterior", "lt")
    importance_weight: WeightEstimator = setting(ChainSpec.importance_weight, "Latent Trajectory", "How the weight's denominator is estimated; none is w = 1", "lt", role=Role.STRUCTURE)
    pool_size: Int = setting(64, "Latent Trajectory", "Critic samples kept for value intervals", ge=8, le=1024, role=Role.STRUCTURE, needs="value_intervals=true")
    value_intervals: bool = setting(False, "Latent Trajectory", "Keep an optimiser's critics for value intervals too, as a baseline", "optimized", role=Role.STRUCTURE)

    evaluation_interval: Annotated[Int, Field(ge=0)] | Literal["auto"] | None = setting("auto", "Evaluation", "Iterations between evaluations; auto is ten a run if it has a folder; null or 0 is none")
    evaluation_duration: Count = setting(10, "Evaluation", "Episodes in one evaluation")
    evaluation_explore: bool = setting(False, "Evaluation", "Draw the actions from the policy, in place of taking the most likely ones")
    evaluation_max_episode_steps: Count | None = setting(None, "Evaluation", "Where evaluation cuts episodes of an env that declares no time limit; null is 10,000, or sooner once episodes prove endless")

    checkpoint_seconds: Positive = setting(120.0, "Checkpoints", "Time between checkpoints", role=Role.INCIDENTAL)
    checkpoints_kept: Count = setting(3, "Checkpoints", "How many of the newest are kept, besides the best", role=Role.INCIDENTAL)

    num_threads: Int = setting(1, "Resources", "torch threads in each process", ge=1, le=1024, role=Role.INCIDENTAL)
    bullet_processes: Count | None = setting(None, "Resources", "The most processes that step a runner's PyBullet envs, which changes no result; null is one for each core, or 1 under Ray", role=Role.INCIDENTAL)
    bfloat16: bool = setting(UpdateSpec.bfloat16, "Resources", "Take the update's large matrix products in bfloat16, on processors that have it")
    num_cpus_per_env_runner: NonNegative = setting(1.0, "Resources", "CPUs that Ray reserves for a remote runner", role=Role.INCIDENTAL)
    num_learners: Int = setting(0, "Resources", "Remote learners; with 0, this process learns", ge=0, le=1024)
    num_cpus_per_learner: NonNegative = setting(1.0, "Resources", "CPUs that Ray reserves for a learner", role=Role.INCIDENTAL)
    num_gpus_per_learner: Share = setting(0.0, "Resources", "The share of a GPU that each learner takes", role=Role.INCIDENTAL)
    # fmt: on

    @model_validator(mode="after")
    def _consistent(self) -> Settings:
        if self.rollout_steps > MAX_ROLLOUT:
            raise ValueError(
                f"rollout_fragment_length={self.rollout_fragment_length} makes a rollout of "
                f"{self.rollout_steps:,} steps, and the limit is {MAX_ROLLOUT:,}; lower it"
            )
        if self.replay:
            self._check_off_policy()
        elif (self.minibatch_size or 0) > self.rollout_steps:
            raise ValueError(
                f"minibatch_size={self.minibatch_size} exceeds the rollout of {self.rollout_steps} "
                "steps; lower it or raise rollout_fragment_length"
            )
        if (self.minibatch_size or self.rollout_steps) < self.num_learners:
            raise ValueError(
                f"num_learners={self.num_learners} exceeds the steps in a minibatch; "
                "lower it or raise minibatch_size"
            )
        if self.gate != "constant" and self.gate_constant != GateSpec.gate_constant:
            raise ValueError(
                f"gate_constant={self.gate_constant} needs gate=constant; set that too"
            )
        if self.encoder_config and self.encoder == "mlp":
            raise ValueError(
                f"encoder_config={self.encoder_config} has no encoder to go to; set encoder to "
                "module:Class, or size the plain network with fcnet_hiddens"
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
        return self

    def _check_off_policy(self) -> None:
        if not 0 < (self.minibatch_size or 0) <= MAX_REPLAY_BATCH:
            raise ValueError(
                f"minibatch_size={self.minibatch_size} is the replay batch; give a number up to "
                f"{MAX_REPLAY_BATCH:,}"
            )
        if self.replay_capacity < self.total_envs:
            raise ValueError(
                f"replay_capacity={self.replay_capacity} is less than one step of each env; raise it"
            )
        needed = max(self.q_subset or 1, 2 if self.optimism or self.backup_sharpness else 1)
        if self.num_q_networks < needed:
            raise ValueError(
                f"num_q_networks={self.num_q_networks} is too few for q_subset, optimism or "
                f"backup_sharpness; raise it to {needed}"
            )

    @property
    def replay(self) -> ReplaySpec | None:
        return pick(ReplaySpec, self) if "off_policy" in self.parts.traits else None

    @property
    def q(self) -> QSpec | None:
        stochastic = "stochastic" in self.parts.traits
        return pick(QSpec, self, stochastic=stochastic) if self.replay else None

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

    def uses(self, name: str) -> bool:
        """Whether the other settings let this one have an effect."""
        other, _, wanted = declared(name)["needs"].partition("=")
        switch = other.removesuffix("!")
        if not switch or not applies(switch, self.parts):
            return True
        return bool(getattr(self, switch) == parse_yaml(wanted, name)) == (switch == other)

    def as_dict(self) -> dict[str, Any]:
        """This method's settings, as data that YAML can hold."""
        wrappers = [
            {class_name(ref): arguments} if arguments else class_name(ref)
            for ref, arguments in map(wrapper_parts, self.wrappers)
        ]
        values = dict(self) | {"encoder": class_name(self.encoder), "wrappers": wrappers}
        method = self.parts
        return {name: plain(value) for name, value in values.items() if applies(name, method)}


# Runs of format 1 were saved without these settings, and go on with the values that they had.
FORMAT_1_VALUES: dict[str, Any] = {"observation_outliers": "clip", "target_kl": None}


def declared(name: str) -> dict[str, Any]:
    extra = Settings.model_fields[name].json_schema_extra
    assert isinstance(extra, dict)
    return extra


def with_role(role: Role) -> tuple[str, ...]:
    return tuple(name for name in Settings.model_fields if declared(name)["role"] is role)


def applies(name: str, method: Method) -> bool:
    return method.traits.issuperset(declared(name)["only"])


def owners(name: str) -> list[Method]:
    return [method for method in METHODS.values() if applies(name, method)]
