"""A network that draws its variable, and so has the variable's own scale as well as its inputs'."""

from __future__ import annotations

from abc import abstractmethod

import torch
from torch import Tensor

from scmlang.ir.nodes import Net
from scmlang.nets.network import Conditional, flat

_FEW_COMPONENTS = 16


class Drawing(Conditional):
    level: Tensor
    unit: Tensor
    warm_up = 0.0
    """The share of the training whose weights are not to be kept."""

    def __init__(self, node: Net) -> None:
        super().__init__(node)
        self.output, self.size, self.in_logs = node.type, node.type.size, node.type.kind == "positive"
        self.is_uniform = self.size > _FEW_COMPONENTS
        """Its components are taken to be alike, as pixels are."""
        self.register_buffer("level", torch.zeros(self.size, dtype=torch.float64, device="cpu"))
        self.register_buffer("unit", torch.ones_like(self.level))

    def _inner(self, values: Tensor) -> Tensor:
        return values.clamp(min=1e-300).log() if self.in_logs else values

    def adapt_output(self, values: Tensor) -> None:
        """To these rows of the variable, NaN where unknown."""
        values = self._inner(flat(values, self.output))
        self.level = values.nanmean(0).nan_to_num(0)
        variances = (values - self.level).square().nanmean(0).nan_to_num(0)
        unit = (variances.mean().expand(self.size) if self.is_uniform else variances).sqrt()
        self.unit = torch.where(unit > 0, unit, 1)

    def standard_output(self, values: Tensor) -> Tensor:
        """Of leading components, on one axis."""
        count = values.shape[-1]
        return ((self._inner(values.to(self.level)) - self.level[:count]) / self.unit[:count]).to(
            next(self.parameters()).dtype
        )

    @abstractmethod
    def penalty(self) -> Tensor:
        """What training adds to the loss of all the rows together."""

    @abstractmethod
    def merit(
        self, values: Tensor, known: Tensor | None, context: Tensor, progress: float | None, random: torch.Generator
    ) -> Tensor:
        """What training raises: each row's log likelihood, or a bound on it. Components are on one axis."""
