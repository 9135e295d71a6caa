"""Stacked multilayer perceptrons, and the flat buffer that holds their parameters."""

import copy
import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rllib_ugtc.core.acceleration.kernels import NONLINEARITIES, Rounding, matmul
from rllib_ugtc.core.specs import Activation

# Long batches go through in pieces: the activations stay in cache and memory stays bounded.
CHUNK = 1024
GPU_CHUNK = 1 << 16
CACHED = 48 * 1024  # numbers in one layer of one member


class StackedMLP(nn.Module):
    """Independent networks of one shape that read the same input: one matmul a layer for all."""

    def __init__(
        self,
        members: int,
        sizes: Sequence[int],
        activation: Activation,
        output_gain: float | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        """Weights start orthogonal or, with no `output_gain`, at zero: a place to copy into."""
        super().__init__()
        self.members, self.sizes, self.activation = members, tuple(sizes), activation
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        for layer, (inputs, outputs) in enumerate(pairwise(sizes), start=2):
            weight = torch.zeros(members, outputs, inputs)
            if output_gain is not None:
                gain = output_gain if layer == len(sizes) else math.sqrt(2)
                for member in weight:
                    nn.init.orthogonal_(member, gain, generator)
            self.weights.append(weight)
            self.biases.append(torch.zeros(members, outputs, 1))
        # Walking a ParameterList costs more than a small layer does.
        self.layers = list(zip(self.weights, self.biases, strict=True))

    def trace(self, inputs: Tensor, rounding: Rounding = Rounding.NONE) -> list[Tensor]:
        """From inputs [features, batch], each layer's input and then the output.

        Each is [members, width, batch].
        """
        activate_ = NONLINEARITIES[self.activation].apply_
        x = inputs.expand(self.members, -1, -1)
        trace, rounded = [x], rounding is Rounding.ALL
        for weight, bias in self.layers[:-1]:
            x = activate_(matmul(weight, x, bias=bias, rounded=rounded))
            trace.append(x)
        weight, bias = self.layers[-1]
        trace.append(matmul(weight, x, bias=bias))
        return trace

    def forward(self, inputs: Tensor) -> Tensor:
        """[features, batch] to [members, outputs, batch], for a batch of any length."""
        pieces = [self.trace(chunk)[-1] for chunk in chunks(inputs)]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=2)

    def backward(
        self, trace: list[Tensor], gradient: Tensor, rounding: Rounding = Rounding.NONE
    ) -> None:
        """Overwrite each parameter's `.grad`, given the loss's gradient at the output.

        Written out because autograd's bookkeeping nearly doubles the time of a small step.
        """
        rounded = bool(rounding)
        for layer in range(len(self.layers) - 1, 0, -1):
            weight, bias = self.layers[layer]
            matmul(gradient, trace[layer].mT, out=weight.grad, rounded=rounded)
            torch.sum(gradient, 2, keepdim=True, out=bias.grad)
            gradient = self._back_through(layer, trace, gradient, rounded)
        # The members share their input, and a product with few rows beats one with few columns.
        weight, bias = self.layers[0]
        assert weight.grad is not None
        transposed = matmul(trace[0][:1], gradient.flatten(0, 1).T[None], rounded=rounded)
        weight.grad.flatten(0, 1).copy_(transposed[0].T)
        torch.sum(gradient, 2, keepdim=True, out=bias.grad)

    def _back_through(
        self, layer: int, trace: list[Tensor], gradient: Tensor, rounded: bool
    ) -> Tensor:
        at_inputs = matmul(self.layers[layer][0].mT, gradient, rounded=rounded)
        return NONLINEARITIES[self.activation].backward(at_inputs, trace[layer])

    def regress(
        self,
        inputs: Tensor,
        targets: Tensor,
        weights: Tensor | float,
        rounding: Rounding = Rounding.NONE,
    ) -> Tensor:
        """Leave the gradient of sum(weights * errors^2) / 2; give the errors [members, batch]."""
        trace = self.trace(inputs, rounding)
        errors = trace[-1].sub_(targets[:, None])
        self.backward(trace, errors * weights, rounding)
        return errors[:, 0]

    def input_gradient(
        self, trace: list[Tensor], gradient: Tensor, first: int, rounding: Rounding = Rounding.NONE
    ) -> Tensor:
        """A gradient at the outputs, as one at the inputs from the `first` on, [inputs, batch]."""
        for layer in range(len(self.layers) - 1, 0, -1):
            gradient = self._back_through(layer, trace, gradient, bool(rounding))
        return matmul(self.layers[0][0].mT[:, first:], gradient).sum(0)

    def member(self, index: int) -> StackedMLP:
        """A view of one member, for as long as the parameters stay where they are."""

        def own(parameter: Tensor) -> Tensor:
            view = parameter[index : index + 1]
            view.grad = None if parameter.grad is None else parameter.grad[index : index + 1]
            return view

        alone = copy.copy(self)
        alone.members, alone.layers = 1, [(own(weight), own(bias)) for weight, bias in self.layers]
        return alone

    def parts(self, batch: int) -> list[StackedMLP]:
        """The stack, in the pieces that are fastest to run: on a CPU, members with many
        activations go one by one, so that these stay in cache."""
        apart = self.members > 1 and max(self.sizes) * batch >= CACHED and self.layers[0][0].is_cpu
        return [self.member(index) for index in range(self.members)] if apart else [self]


def chunks(batch: Tensor, shrink: int = 1) -> tuple[Tensor, ...]:
    size = (CHUNK if batch.is_cpu else GPU_CHUNK) // max(shrink, 1) or 1
    return (batch,) if batch.shape[-1] <= size else batch.split(size, dim=-1)


class Flat(NamedTuple):
    values: Tensor
    gradient: Tensor

    def split(self, at: int) -> tuple[Flat, Flat]:
        head, tail = slice(at), slice(at, None)
        return Flat(self.values[head], self.gradient[head]), Flat(
            self.values[tail], self.gradient[tail]
        )


def flatten(parameters: Iterable[nn.Parameter]) -> Flat:
    """Move parameters and their gradients into one buffer each, leaving views in their place."""
    parameters = list(parameters)
    values = torch.cat([parameter.detach().flatten() for parameter in parameters])
    flat = Flat(values, torch.zeros_like(values))
    start = 0
    for parameter in parameters:
        span = slice(start, start + parameter.numel())
        parameter.data = flat.values[span].view(parameter.shape)
        parameter.grad = flat.gradient[span].view(parameter.shape)
        start = span.stop
    return flat
