# Settings by task, then by backbone. A preset serves the backbone and all its variants: each
# takes the settings that belong to it.

default:
  ppo:
    target_kl: 0.05
    gate_momentum: 0  # the paper's 0.99 lags behind the ensemble, and the gate sticks near 1
  a2c:
    gate_momentum: 0
    num_envs_per_env_runner: 16
    rollout_fragment_length: 8
    num_epochs: 1
    minibatch_size: null
    clip_param: null
    optimizer: rmsprop
    normalize_advantages: false
  sac: &off-policy
    steps: 100k
    num_envs_per_env_runner: 1
    rollout_fragment_length: 16
    lr: 5e-4
    grad_clip: null
    fcnet_hiddens: [256, 256]
    fcnet_activation: relu
    critic_lr: 5e-4
    inner_steps: 1
  td3: {<<: *off-policy, policy_delay: 2}
  ddpg: {<<: *off-policy, num_q_networks: 1, target_noise: 0}

CartPole-v1:
  ppo:
    steps: 100k
    num_envs_per_env_runner: 16
    rollout_fragment_length: 64
    gamma: 0.98
    lr: [[0, 1e-3], [60%, 1e-4], [100%, 1e-5]]
    clip_param: [[0, 0.2], [100%, 0.02]]
  a2c:
    steps: 300k

Pendulum-v1:
  ppo:
    steps: 200k
    gamma: 0.9
  a2c:
    steps: 1M
    num_envs_per_env_runner: 8
    gamma: 0.9
    lambda_: 0.9
    lr: [[0, 7e-4], [100%, 2e-5]]
    use_sde: true
    sde_sample_freq: 8
    log_std_init: -2
  sac: &pendulum
    steps: 20k
    evaluation_duration: 50
    gamma: 0.98
    lr: 1e-3
    critic_lr: 1e-3
    tau: 0.01
    minibatch_size: 128
    fcnet_hiddens: [64, 64]
  td3: *pendulum
  ddpg: *pendulum

IndoorEscape-v0:
  a2c: &grid-a2c
    steps: 1536k
    num_envs_per_env_runner: 32
    rollout_fragment_length: 32
    gamma: 0.9
    lambda_: 1
    optimizer: adam
    normalize_advantages: true
    lr: [[40%, 1e-2], [80%, 3e-4], [100%, 3e-5]]
    entropy_coeff: 0.3
  ppo: &grid-ppo
    <<: *grid-a2c
    num_epochs: 3
    minibatch_size: null
    lr: [[40%, 4e-3], [80%, 1e-4], [100%, 1e-5]]

SlipperyGrid-v0: &mdp
  a2c: {<<: *grid-a2c, steps: 512k, entropy_coeff: 0.05}
  ppo: {<<: *grid-ppo, steps: 512k, entropy_coeff: 0.05}

SparseGrid-v0: *mdp

RandomMDP-v0: *mdp

HopperBulletEnv-v0: &bullet
  ppo: &bullet-ppo
    steps: 2M
    rollout_fragment_length: 256
    minibatch_size: 512
    lambda_: 0.9
    lambda_slow: 0.9
    lr: [[0, 5e-4], [100%, 2e-5]]
    fcnet_hiddens: [128, 128]
    fcnet_activation: relu
    use_sde: true
    log_std_init: -2
  a2c: &bullet-a2c
    steps: 2M
    gamma: 0.98
    lambda_: 0.9
    lr: [[0, 1e-3], [100%, 5e-5]]
    entropy_coeff: 0.003
    vf_loss_coeff: 0.4
    use_sde: true
    sde_sample_freq: 8
    log_std_init: -2.5
  sac: &bullet-sac
    steps: 600k
    num_envs_per_env_runner: 8
    rollout_fragment_length: 8
    updates_per_step: 0.25
    lr: &bullet-lr [[30%, 7e-4], [100%, 1e-4]]
    critic_lr: *bullet-lr
    tau: 0.01
    fcnet_hiddens: [128, 128]
    num_steps_sampled_before_learning_starts: 10k
  td3: *bullet-sac
  ddpg: *bullet-sac

# Without the entropy bonus and the shorter horizon, the walker often settles for standing still,
# and the cheetah for its first gait.
Walker2DBulletEnv-v0:
  <<: *bullet
  ppo: &walker-ppo
    <<: *bullet-ppo
    steps: 3M
    gamma: 0.98
    lr: [[50%, 1.5e-4], [100%, 2e-5]]
    clip_param: 0.3
    entropy_coeff: 0.012
    inner_steps: 1  # 1 and 2 learned sooner than 5 on the tuning seeds
  a2c: {<<: *bullet-a2c, gamma: 0.97, entropy_coeff: 0.01, fcnet_activation: relu}

HalfCheetahBulletEnv-v0:
  <<: *bullet
  ppo:
    <<: *walker-ppo
    steps: 2M
    lambda_: 0.85
    lr: [[50%, 2e-4], [100%, 2e-5]]
    entropy_coeff: [[50%, 0.02], [100%, 0.003]]
    log_std_init: -2.5
    inner_steps: 5
  a2c: {<<: *bullet-a2c, gamma: 0.97}

ReacherBulletEnv-v0:
  ppo:
    <<: *bullet-ppo
    steps: 1M
    evaluation_duration: 100
    lr: [[50%, 2e-4], [100%, 2e-5]]
    clip_param: 0.3
    lambda_: 0.92
    log_std_init: -2.7
  a2c:
    <<: *bullet-a2c
    steps: 1M
    evaluation_duration: 100
    gamma: 0.99
    entropy_coeff: 0
    fcnet_activation: relu
  sac: &reacher-sac {<<: *bullet-sac, steps: 300k, evaluation_duration: 100}
  td3: *reacher-sac
  ddpg: *reacher-sac

Hopper-v5: &mujoco
  ppo:
    steps: 1M
    lr: [[0, 5e-4], [100%, 2e-5]]
    log_std_init: -0.5
  a2c:
    steps: 1M
    log_std_init: -0.5
  sac: &mujoco-sac
    steps: 1M
    lr: 3e-4
    critic_lr: 3e-4
    num_steps_sampled_before_learning_starts: 10k
  td3: *mujoco-sac
  ddpg: *mujoco-sac

Hopper-v4: *mujoco
