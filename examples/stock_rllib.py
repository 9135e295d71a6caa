"""RLlib's own PPO with an RLModule of your own, and UGTC and the sampled critic attached."""

import argparse
from typing import Any

import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import nn

from rllib_ugtc import attach
from rllib_ugtc.rllib.instance import connect, shut_down

BATCH = 1000


class MyModule(TorchRLModule, ValueFunctionAPI):
    """Written for stock PPO. It knows nothing of this package."""

    def setup(self) -> None:
        width = self.model_config["width"]
        self.body = nn.Sequential(
            nn.Linear(self.observation_space.shape[0], width), nn.LayerNorm(width), nn.GELU()
        )
        self.policy = nn.Linear(width, self.action_space.n)
        self.value = nn.Linear(width, 1)

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return {Columns.ACTION_DIST_INPUTS: self.policy(self.body(batch[Columns.OBS]))}

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> torch.Tensor:
        return self.value(self.body(batch[Columns.OBS])).squeeze(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30_000, help="default: %(default)s")
    arguments = parser.parse_args()

    config = (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=0, num_envs_per_env_runner=8)
        .training(train_batch_size_per_learner=BATCH, num_epochs=6, lr=1e-3, gamma=0.98)
        .rl_module(rl_module_spec=RLModuleSpec(MyModule, model_config={"width": 64}))
        .debugging(seed=0)
    )
    attach(config, "ugtc-lt", lambda_slow=0.95)

    torch.set_num_threads(1)  # more only slow networks this small
    started = connect()  # a private Ray instance; the one that RLlib starts listens to the network
    algorithm = config.build_algo()
    try:
        for _ in range(0, arguments.steps, BATCH):
            result = algorithm.train()
            score = result["env_runners"]["episode_return_mean"]
            gate = result["learners"]["default_policy"]["gate_mean"]
            print(f"return {score:5.1f}  gate {gate:.2f}")
        print(f"Final return {score:.1f}")
        if algorithm.iteration >= 8:
            value, low, high = algorithm.get_module().value_interval([0.0, 0.0, 0.0, 0.0])
            print(f"An upright pole is worth {value:.1f}, and from {low:.1f} to {high:.1f} at 95%")
    finally:
        algorithm.stop()
        if started:
            shut_down()


if __name__ == "__main__":
    main()
