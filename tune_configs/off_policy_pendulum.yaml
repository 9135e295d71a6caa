# SAC and TD3, with and without UGTC, at the preset's budget.
methods: [sac, ugtc-sac, td3, ugtc-td3]
envs: [Pendulum-v1]
seeds: 10
