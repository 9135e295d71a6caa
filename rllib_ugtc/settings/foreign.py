"""Settings of RLlib, Stable-Baselines3 and its RL Zoo, and what takes their place here.

None is translated silently: few mean quite the same here, and a run's files should hold the names
that it was given.
"""

# One line for each entry.
# ruff: noqa: E501

from typing import Any, NamedTuple

from rllib_ugtc.settings.method import Method


class Foreign(NamedTuple):
    names: str  # with spaces between them
    advice: str
    accepted: tuple[Any, ...] = ()  # values that ask for nothing, or for what happens anyway
    only: str = ""  # a trait, as in `Method.traits`, of the methods that this entry is about

    def accepts(self, value: Any) -> bool:
        return any(same(value, option) for option in self.accepted)


def same(value: Any, option: Any) -> bool:
    """Equality that is safe for arrays, and blind to the case of text."""
    if isinstance(value, str) and not isinstance(option, bool | int | float):
        return value.lower() == str(option).lower()
    return isinstance(value, bool | int | float | dict | list | None) and value == option


_OFF = (None, False)
EMPTY: tuple[Any, ...] = (None, {}, [])
_BOTH = (True, False)

# Of the entries for a name, the first that fits the method holds.
# fmt: off
FOREIGN = (
    # The budget and the batches
    Foreign("n_timesteps total_timesteps num_timesteps timesteps_total", "set steps"),
    Foreign("n_envs num_envs num_envs_per_worker", "set num_envs_per_env_runner"),
    Foreign("num_workers num_rollout_workers", "set num_env_runners"),
    Foreign("n_steps", "remove it; Q targets look one step ahead", (1,), "off_policy"),
    Foreign("n_steps num_steps", "set rollout_fragment_length"),
    Foreign("n_step", "remove it; Q targets look one step ahead", (1,)),
    Foreign("train_batch_size train_batch_size_per_learner", "set minibatch_size", only="off_policy"),
    Foreign("train_batch_size train_batch_size_per_learner", "set rollout_fragment_length; the batch is that × num_envs_per_env_runner for each runner"),
    Foreign("batch_size sgd_minibatch_size mini_batch_size_per_learner", "set minibatch_size"),
    Foreign("n_epochs num_sgd_iter update_epochs", "set num_epochs"),
    Foreign("shuffle_batch_per_epoch shuffle_sequences", "remove it; minibatches are always shuffled", (True,)),
    Foreign("batch_mode", "remove it; a rollout has rollout_fragment_length steps", ("truncate_episodes",)),
    Foreign("count_steps_by", "remove it; steps counts env steps", ("env_steps",)),

    # The objective and the optimiser
    Foreign("learning_rate", "set lr"),
    Foreign("actor_lr alpha_lr optimization optimization_config", "set lr, which serves the actor, SAC's α and, but for lt- methods, the critics", EMPTY),
    Foreign("lr_schedule", "set lr to the schedule", (None,)),
    Foreign("entropy_coeff_schedule", "set entropy_coeff to the schedule", (None,)),
    Foreign("gae_lambda", "set lambda_fast and lambda_slow", only="ugtc"),
    Foreign("gae_lambda", "set lambda_"),
    Foreign("use_gae", "remove it; advantages always come from GAE, and lambda_=1 gives whole returns", (True,)),
    Foreign("use_critic", "remove it; every method has a critic", (True,)),
    Foreign("clip_range clip_coef", "set clip_param"),
    Foreign("clip_range_vf vf_clip_param", "remove it; the critic's loss is never clipped, as returns are standardised instead", (None, float("inf"))),
    Foreign("use_kl_loss kl_coeff kl_target", "set target_kl, which ends an update; the objective has no KL penalty", (None, 0)),
    Foreign("ent_coef", "set initial_alpha; the weight is always tuned, toward target_entropy", ("auto",), "stochastic"),
    Foreign("ent_coef", "set entropy_coeff"),
    Foreign("vf_coef", "set vf_loss_coeff"),
    Foreign("max_grad_norm", "set grad_clip"),
    Foreign("grad_clip_by", "remove it; grad_clip limits the norm of the whole gradient", ("global_norm",)),
    Foreign("normalize_advantage", "set normalize_advantages"),
    Foreign("use_rms_prop optimizer_class", "set optimizer to adam, rmsprop or sgd"),
    Foreign("rms_prop_eps optimizer_kwargs", "remove it; of the optimizer, only its kind, lr and grad_clip can be set", (*EMPTY, 1e-5)),

    # The replay and off-policy updates
    Foreign("buffer_size replay_buffer_config", "set replay_capacity; the replay is uniform", EMPTY),
    Foreign("prioritized_replay replay_buffer_class replay_buffer_kwargs optimize_memory_usage", "remove it; the replay is uniform, and has only replay_capacity", (*EMPTY, False)),
    Foreign("rollout_buffer_class rollout_buffer_kwargs", "remove it; rollouts have one form", EMPTY),
    Foreign("store_buffer_in_checkpoints", "remove it; checkpoints always hold the replay", (True,)),
    Foreign("learning_starts", "set num_steps_sampled_before_learning_starts"),
    Foreign("gradient_steps", "set updates_per_step to gradient_steps / (train_freq × n_envs), or to 1 for -1"),
    Foreign("train_freq", "set rollout_fragment_length for the steps between updates, and updates_per_step for their number"),
    Foreign("training_intensity", "set updates_per_step to training_intensity / minibatch_size", (None,)),
    Foreign("target_update_interval target_network_update_freq", "set tau; the targets move with every step of the actor", (0, 1)),
    Foreign("twin_q n_critics", "set num_q_networks"),
    Foreign("action_noise noise_std noise_type", "set exploration_noise; the noise is Gaussian", (None, "normal"), "deterministic"),
    Foreign("action_noise noise_std noise_type", "remove it; this policy draws its own actions, and only td3 and ddpg have exploration_noise", (None,)),
    Foreign("exploration_config explore", "remove it; training always explores, and evaluation_explore says whether evaluation does", (*EMPTY, True, {"type": "StochasticSampling"})),
    Foreign("target_policy_noise", "set target_noise"),
    Foreign("use_sde_at_warmup", "remove it; actions are uniform until learning starts", _OFF),

    # Networks
    Foreign("policy policy_kwargs", "set fcnet_hiddens and fcnet_activation, and encoder for a network of your own", EMPTY),
    Foreign("net_arch q_model_config policy_model_config head_fcnet_hiddens post_fcnet_hiddens fusionnet_hiddens", "set fcnet_hiddens, which serves actor and critics", EMPTY),
    Foreign("activation_fn head_fcnet_activation post_fcnet_activation fusionnet_activation", "set fcnet_activation", (None,)),
    Foreign("features_extractor_class custom_model rl_module_spec catalog_class", "set encoder to a torch module of your own", (None,)),
    Foreign("features_extractor_kwargs custom_model_config", "set encoder_config", EMPTY),
    Foreign("conv_filters conv_activation", "set encoder to a convolutional module of your own", EMPTY),
    Foreign("vf_share_layers", "remove it; actor and critics have hidden layers of their own", (False,)),
    Foreign("free_log_std", "remove it; on-policy, the width of the noise is always a free parameter", (True,), "on_policy"),
    Foreign("free_log_std", "remove it; off-policy, the width of the noise is no free parameter", (False,)),
    Foreign("ortho_init fcnet_kernel_initializer fcnet_bias_initializer head_fcnet_kernel_initializer head_fcnet_bias_initializer", "remove it; weights start orthogonal, and biases at 0", (None, True, "orthogonal_", "zeros_")),
    Foreign("fcnet_kernel_initializer_kwargs fcnet_bias_initializer_kwargs head_fcnet_kernel_initializer_kwargs head_fcnet_bias_initializer_kwargs", "remove it; weights start orthogonal, and biases at 0", EMPTY),
    Foreign("fcnet_use_layernorm head_fcnet_use_layernorm use_attention", "set encoder to a torch module that has such layers", _OFF),
    Foreign("use_expln squash_output", "remove it; gSDE has only use_sde, sde_sample_freq and log_std_init", _OFF),
    Foreign("use_lstm lstm_cell_size max_seq_len lstm_use_prev_action lstm_use_prev_reward", "remove it; recurrent policies are not supported", _OFF),

    # Envs
    Foreign("env_id", "set env"),
    Foreign("env_kwargs", "set env_config", EMPTY),
    Foreign("env_wrapper vec_env_wrapper", "set wrappers", EMPTY),
    Foreign("frame_stack", "add gymnasium.wrappers:FrameStackObservation to wrappers", (None, 1)),
    Foreign("clip_rewards", "add gymnasium.wrappers:ClipReward to wrappers", _OFF),
    Foreign("horizon max_episode_steps", "add gymnasium.wrappers:TimeLimit to wrappers", (None,)),
    Foreign("observation_filter", "set normalize_observations, which is on by default", ("NoFilter",)),
    Foreign("normalize normalize_kwargs norm_obs norm_reward", "set normalize_observations and normalize_returns, which are on by default"),
    Foreign("normalize_actions", "remove it; actions are always scaled to the env's bounds", (True,)),
    Foreign("clip_actions", "remove it; actions always lie within the env's bounds", _BOTH),
    Foreign("disable_env_checking", "remove it; RLlib's check of the env is never run", _BOTH),
    Foreign("observation_space action_space", "remove it; the spaces are read from the env", (None,)),
    Foreign("action_mask_key", "remove it; action masks are not supported", (None,)),
    Foreign("render_env", "remove it; `ugtc evaluate --video` records an episode", _OFF),
    Foreign("gym_env_vectorize_mode remote_worker_envs", "set num_env_runners to step envs in other processes", ("sync", False)),
    Foreign("policies policy_mapping_fn policies_to_train multiagent", "remove it; multi-agent training is not supported", EMPTY),

    # Evaluation, logs and checkpoints
    Foreign("eval_freq", "set evaluation_interval, in iterations"),
    Foreign("n_eval_episodes eval_episodes evaluation_num_episodes", "set evaluation_duration"),
    Foreign("deterministic", "set evaluation_explore, which is its opposite", (True,)),
    Foreign("evaluation_config", "keep only explore, or set evaluation_explore; evaluation has the settings of training", EMPTY),
    Foreign("evaluation_duration_unit", "remove it; evaluation_duration counts episodes", ("episodes",)),
    Foreign("evaluation_num_env_runners evaluation_num_workers evaluation_parallel_to_training", "remove it; evaluation runs between iterations, and has no runners of its own", (0,)),
    Foreign("evaluation_force_reset_envs_before_iteration", "remove it; each evaluation starts new episodes", (True,)),
    Foreign("evaluation_sample_timeout_s", "set sample_timeout_s"),
    Foreign("stats_window_size metrics_num_episodes_for_smoothing", "remove it; means are over the last 100 episodes", (100,)),
    Foreign("min_time_s_per_iteration min_sample_timesteps_per_iteration min_train_timesteps_per_iteration", "set rollout_fragment_length; an iteration is one rollout", (None, 0)),
    Foreign("tensorboard_log", "give --out, or run_dir in Python; the run folder holds the events", (None,)),
    Foreign("save_freq checkpoint_freq", "set checkpoint_seconds"),
    Foreign("verbose", "remove it; the command shows its progress, and train() returns it", (0,)),
    Foreign("callback", "give RLlib callbacks to UGTCConfig.callbacks", EMPTY),

    # Resources
    Foreign("num_gpus device num_gpus_per_learner_worker", "set num_gpus_per_learner", (None, 0, "cpu", "auto")),
    Foreign("num_gpus_per_env_runner num_gpus_per_worker", "set num_gpus_per_learner; runners act on the CPU", (0,)),
    Foreign("num_cpus_per_worker", "set num_cpus_per_env_runner"),
    Foreign("num_learner_workers", "set num_learners"),
    Foreign("num_cpus_per_learner_worker", "set num_cpus_per_learner"),
    Foreign("eager_tracing", "remove it; everything is in torch", _BOTH),
    Foreign("create_local_env_runner validate_env_runners_after_construction", "remove it; runners are always built and checked", (True,)),
    Foreign("framework", "remove it; everything is in torch", ("torch",)),
    Foreign("enable_rl_module_and_learner enable_env_runner_and_connector_v2 enable_connectors", "remove it; only RLlib's new API stack is used", (True,)),
    Foreign("add_default_connectors_to_env_to_module_pipeline add_default_connectors_to_module_to_env_pipeline add_default_connectors_to_learner_pipeline", "remove it; your connectors always run beside the built-in steps", (True,)),
    Foreign("restart_failed_env_runners", "remove it; a failed runner is always replaced", (True,)),
)
# fmt: on

# Values by which those libraries say "the default", for settings that have the same name here.
UNSET: dict[str, tuple[Any, ...]] = {
    "lr": (None,),
    "num_cpus_per_learner": ("auto",),
    "optimizer": ({},),
    "rollout_fragment_length": ("auto",),
    "sde_sample_freq": (-1,),
    "seed": (None,),
    "target_entropy": ("auto",),
}


def foreign(name: object, method: Method | None = None) -> Foreign | None:
    traits = {"", *(method.traits if method else ())}
    return next((e for e in FOREIGN if name in e.names.split() and e.only in traits), None)
