"""What an algorithm may ask of a network. The batch is the last axis."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from rllib_ugtc.core.acceleration.kernels import Rounding

# Long batches go through in pieces: the activations stay in cache and memory stays bounded.
CHUNK = 1024
GPU_CHUNK = 1 << 16


class Pullback(Protocol):
    def __call__(self, at_outputs: Tensor, /, inputs_from: int | None = None) -> Tensor | None:
        """Carry the loss's gradient at the outputs back (a vector-Jacobian product).

        After a pass with `train`, this overwrites each parameter's `.grad`. With `inputs_from`, it
        gives the gradient at the inputs from that row on, [inputs, batch].
        """


class Pass(NamedTuple):
    outputs: Tensor  # [members, outputs, batch]
    latent: Tensor  # [members, width, batch]: what the last layer read
    pullback: Pullback


class Network(nn.Module):
    """`members` functions of the same input."""

    members: int

    def forward(
        self, inputs: Tensor, rounding: Rounding = Rounding.NONE, *, train: bool = False
    ) -> Pass:
        """From inputs [features, batch]. `train` marks the pass of a gradient step."""
        raise NotImplementedError

    def predict(self, inputs: Tensor) -> Tensor:
        """The outputs alone, for a batch of any length."""
        pieces = [self.forward(chunk).outputs for chunk in chunks(inputs)]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=2)

    def regress(
        self,
        inputs: Tensor,
        targets: Tensor,
        weights: Tensor | float,
        rounding: Rounding = Rounding.NONE,
        inputs_from: int | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Leave the gradient of sum(weights * errors^2) / 2. Gives the errors [members, batch],
        and what the pullback does."""
        outputs, _, pullback = self.forward(inputs, rounding, train=True)
        errors = outputs.sub_(targets[:, None])
        return errors[:, 0], pullback(errors * weights, inputs_from)


def chunks(batch: Tensor, shrink: int = 1) -> tuple[Tensor, ...]:
    size = (CHUNK if batch.is_cpu else GPU_CHUNK) // max(shrink, 1) or 1
    return (batch,) if batch.shape[-1] <= size else batch.split(size, dim=-1)
