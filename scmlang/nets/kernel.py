"""A smooth function: a linear part, and Gaussian bumps with a length for each input."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from scmlang.ir.nodes import Net
from scmlang.nets.network import Network, parameter


def bumps(points: Tensor, centres: Tensor) -> Tensor:
    exponent = torch.addmm(centres.square().sum(1).mul(-0.5), points, centres.T)
    # Far below this, exp is slow and its result is lost in any sum.
    return exponent.sub_(points.square().sum(1, keepdim=True), alpha=0.5).clamp(min=-200).exp_()


_BUMPS_AT_ONCE = 2**17


class Kernel(Network):
    def __init__(self, node: Net) -> None:
        super().__init__(node, 0)
        self.relevance = parameter(self.inputs)
        """One over each standardised input's length."""
        self.place(torch.zeros_like(self.relevance), self.relevance.new_zeros((0, self.inputs)))

    def place(self, relevance: Tensor, centres: Tensor) -> None:
        """The centres are on the scale of the inputs times their relevance."""
        self.relevance, self.centres = nn.Parameter(relevance.clone()), nn.Parameter(centres.clone())
        self.head = parameter(len(self.bias), self.inputs + len(centres))

    def randomise(self, random: torch.Generator) -> None:
        centres = self.relevance.new_empty((32, self.inputs)).normal_(generator=random)
        self.place(torch.full_like(self.relevance.detach(), self.inputs**-0.5), centres * self.inputs**-0.5)

    def rows_at_once(self) -> int:
        return 256 * max(_BUMPS_AT_ONCE // (256 * max(len(self.centres), 32)), 1)

    def features(self, standard: Tensor) -> Tensor:
        return torch.cat([standard, bumps(standard * self.relevance, self.centres)], dim=1)

    def restore(self, arrays: Mapping[str, Any]) -> None:
        self.place(self.relevance.detach(), self.relevance.new_zeros((len(arrays["centres"]), self.inputs)))
        super().restore(arrays)
