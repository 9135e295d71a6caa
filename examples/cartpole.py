"""UGTC-PPO on CartPole."""

import argparse

from rllib_ugtc import UGTCConfig


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", default="100k", help="env steps; default: %(default)s")
    parser.add_argument("--out", help="a run folder, for checkpoints and TensorBoard events")
    arguments = parser.parse_args()

    # The task's preset fills in every setting that is not given here.
    config = UGTCConfig("ugtc-ppo").environment("CartPole-v1")
    algorithm = config.training(steps=arguments.steps, run_dir=arguments.out).build_algo()
    done = False
    while not done:
        result = algorithm.train()
        done = result["done"]
        if done or result["training_iteration"] % 20 == 0:
            steps, sampled = result["num_env_steps_sampled_lifetime"], result["env_runners"]
            print(f"{steps:>9,} steps, return {sampled['episode_return_mean']:.1f}")

    print(f"Final return {algorithm.evaluate()['env_runners']['episode_return_mean']:.1f}")
    algorithm.stop()


if __name__ == "__main__":
    main()
