"""The user's network of the `encoder` workload."""

from gymnasium import spaces
from torch import Tensor, nn


class Extractor(nn.Module):
    features_dim = 64  # Stable-Baselines3 reads this

    def __init__(self, observation_space: spaces.Box) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Linear(observation_space.shape[0], 64), nn.LayerNorm(64), nn.ReLU()),
            *(nn.Linear(64, 64), nn.LayerNorm(64), nn.ReLU()),
        )

    def forward(self, observations: Tensor) -> Tensor:
        return self.layers(observations)
