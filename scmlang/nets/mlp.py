"""A multilayer perceptron."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor, nn

from scmlang.ir.nodes import Net
from scmlang.nets.network import Network, parameter, randomise_layers, with_hidden


class Mlp(Network):
    """Its head reads the inputs as well as the last layer, so what is linear needs no hidden unit."""

    def __init__(self, node: Net) -> None:
        super().__init__(node, node.hidden[-1] + sum(len(arg.type.labels) or arg.type.size for arg in node.args))
        self.activation = node.activation
        sizes = [self.inputs, *node.hidden]
        self.weights = nn.ParameterList(parameter(after, before) for before, after in itertools.pairwise(sizes))
        self.biases = nn.ParameterList(parameter(size) for size in node.hidden)

    def randomise(self, random: torch.Generator) -> None:
        randomise_layers(self.weights, self.biases, random)

    def features(self, standard: Tensor) -> Tensor:
        return with_hidden(standard, self.weights, self.biases, self.activation)
