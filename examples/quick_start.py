"""The UGTC paper's three quick starts. `hopper` needs the `mujoco` extra."""

import argparse

from rllib_ugtc import UGTCConfig

QUICK_STARTS = {
    "cartpole": ("ugtc-ppo", "CartPole-v1"),
    "hopper": ("ugtc-ppo", "Hopper-v5"),
    "pendulum": ("ugtc-td3", "Pendulum-v1"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=QUICK_STARTS)
    parser.add_argument("--steps", help="env steps; default: the preset's")
    parser.add_argument("--out", help="a run folder, for checkpoints and TensorBoard events")
    arguments = parser.parse_args()

    # The task's preset fills in every setting that is not given here.
    method, env = QUICK_STARTS[arguments.name]
    config = UGTCConfig(method).environment(env)
    config.training(steps=arguments.steps or config.steps, run_dir=arguments.out)
    algorithm = config.build_algo()
    iterations = config.settings.iterations
    for left in reversed(range(iterations)):
        result = algorithm.train()
        if left % max(iterations // 10, 1) == 0:
            steps, sampled = result["num_env_steps_sampled_lifetime"], result["env_runners"]
            print(f"{steps:>9,} steps, return {sampled['episode_return_mean']:.1f}")

    print(f"Final return {algorithm.evaluate()['env_runners']['episode_return_mean']:.1f}")
    algorithm.stop()


if __name__ == "__main__":
    main()
