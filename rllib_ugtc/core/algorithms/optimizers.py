"""Optimisers on one flat buffer. Nothing in a step waits for the device."""

import torch
from torch import Tensor, nn

from rllib_ugtc.core.networks.flat import Flat
from rllib_ugtc.core.specs import OptimizerName


class Optimizer(nn.Module):
    """Adam, RMSprop or plain SGD, after clipping the gradient to a norm of `clip`.

    The step size is an argument and no part of the state, so a restored run obeys new settings.
    `torch.optim` would add its overhead to every step, and a second of imports to start-up.
    """

    steps: Tensor
    momentum: Tensor
    square: Tensor

    def __init__(
        self, name: OptimizerName, flat: Flat, clip: float | None, epsilon: float = 1e-5
    ) -> None:
        super().__init__()
        self.name, self.flat, self.clip, self.epsilon = name, flat, clip, epsilon
        self.register_buffer("steps", flat.values.new_zeros(()))
        self.register_buffer("momentum", torch.zeros_like(flat.values))
        self.register_buffer("square", torch.zeros_like(flat.values))

    def step(self, lr: Tensor) -> None:
        values, gradient = self.flat
        if self.clip is not None:
            norm = torch.linalg.vector_norm(gradient)
            gradient.div_(norm.div_(self.clip).clamp_min_(1))
        if self.name == "adam":
            torch._fused_adam_(
                [values],
                [gradient],
                [self.momentum],
                [self.square],
                [],
                [self.steps.add_(1)],
                lr=lr,
                beta1=0.9,
                beta2=0.999,
                weight_decay=0.0,
                eps=self.epsilon,
                amsgrad=False,
                maximize=False,
            )
            return
        if self.name == "rmsprop":
            square = self.square.lerp_(gradient.square(), 0.01)
            gradient = gradient / square.sqrt().add_(self.epsilon)
        values.addcmul_(gradient, lr, value=-1)
