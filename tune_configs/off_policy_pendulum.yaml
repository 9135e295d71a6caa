# All twelve off-policy methods, at the preset's budget.
methods: [sac, ugtc-sac, lt-sac, ugtc-lt-sac, td3, ugtc-td3, lt-td3, ugtc-lt-td3,
          ddpg, ugtc-ddpg, lt-ddpg, ugtc-lt-ddpg]
envs: [Pendulum-v1]
seeds: 10
