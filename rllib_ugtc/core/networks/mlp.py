"""Stacked multilayer perceptrons, with their gradients written out."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from rllib_ugtc.core.acceleration.kernels import NONLINEARITIES, Rounding, matmul
from rllib_ugtc.core.networks.protocol import Network, Pass
from rllib_ugtc.core.specs import Activation

CACHED = 48 * 1024  # numbers in one layer of one member


class StackedMLP(Network):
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

    def forward(
        self, inputs: Tensor, rounding: Rounding = Rounding.NONE, *, train: bool = False
    ) -> Pass:
        activate_ = NONLINEARITIES[self.activation].apply_
        x = inputs.expand(self.members, -1, -1)
        read, rounded = [x], rounding is Rounding.ALL  # each layer's input
        for weight, bias in self.layers[:-1]:
            x = activate_(matmul(weight, x, bias=bias, rounded=rounded))
            read.append(x)
        weight, bias = self.layers[-1]
        pullback = partial(self._pull_back, read, bool(rounding), train)
        return Pass(matmul(weight, x, bias=bias), x, pullback)

    def _pull_back(
        self,
        read: list[Tensor],
        rounded: bool,
        train: bool,
        gradient: Tensor,
        inputs_from: int | None = None,
    ) -> Tensor | None:
        """Written out because autograd's bookkeeping nearly doubles the time of a small step."""
        through_activation = NONLINEARITIES[self.activation].backward
        for layer in range(len(self.layers) - 1, 0, -1):
            weight, bias = self.layers[layer]
            if train:
                matmul(gradient, read[layer].mT, out=weight.grad, rounded=rounded)
                torch.sum(gradient, 2, keepdim=True, out=bias.grad)
            gradient = through_activation(matmul(weight.mT, gradient, rounded=rounded), read[layer])
        weight, bias = self.layers[0]
        if train:
            # The members share their input, and a product with few rows beats one with few columns.
            assert weight.grad is not None
            transposed = matmul(read[0][:1], gradient.flatten(0, 1).T[None], rounded=rounded)
            weight.grad.flatten(0, 1).copy_(transposed[0].T)
            torch.sum(gradient, 2, keepdim=True, out=bias.grad)
        if inputs_from is None:
            return None
        return matmul(weight.mT[:, inputs_from:], gradient).sum(0)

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
