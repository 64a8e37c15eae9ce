"""A multilayer perceptron."""

from __future__ import annotations

import torch
from torch import Tensor

from scmlang.ir.nodes import Net
from scmlang.nets.network import Network, hidden_layers, randomise_layers, width_of, with_hidden


class Mlp(Network):
    """Its head reads the inputs as well as the last layer, so what is linear needs no hidden unit."""

    def __init__(self, node: Net) -> None:
        super().__init__(node, node.hidden[-1] + sum(width_of(arg.type) for arg in node.args))
        self.activation = node.activation
        self.weights, self.biases = hidden_layers([self.inputs, *node.hidden])

    def randomise(self, random: torch.Generator) -> None:
        randomise_layers(self.weights, self.biases, random)

    def features(self, standard: Tensor) -> Tensor:
        return with_hidden(standard, self.weights, self.biases, self.activation)
