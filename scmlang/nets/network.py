"""What the networks share: inputs on a standard scale, features of them, and a linear head."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from scmlang.ir.nodes import Net
from scmlang.ir.types import Type

_ROWS_AT_ONCE = 512
"""Matrix products round differently for other numbers of rows, so they always get this many."""


def width_of(type_: Type) -> int:
    return len(type_.labels) or type_.size


def side_by_side(values: Sequence[Tensor], types: Sequence[Type]) -> Tensor:
    """The inputs on one last axis, with an indicator for each label."""
    parts = []
    for value, type_ in zip(values, types, strict=True):
        if type_.labels:
            parts.append((value[..., None] == torch.arange(type_.levels, device=value.device)).to(value.dtype))
        else:
            parts.append(value.reshape((*value.shape[: value.ndim - len(type_.shape)], type_.size)))
    batch = torch.broadcast_shapes(*(part.shape[:-1] for part in parts))
    return torch.cat([part.expand(*batch, -1) for part in parts], dim=-1)


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape, dtype=torch.float64, device="cpu"))


class Network(nn.Module, ABC):
    centre: Tensor
    spread: Tensor

    def __init__(self, node: Net, features: int) -> None:
        super().__init__()
        self.input_types, self.shape = [arg.type for arg in node.args], node.type.shape
        self.inputs = sum(map(width_of, self.input_types))
        self.register_buffer("centre", torch.zeros(self.inputs, dtype=torch.float64, device="cpu"))
        self.register_buffer("spread", torch.ones_like(self.centre))
        self.head, self.bias = parameter(node.type.size, features), parameter(node.type.size)

    @abstractmethod
    def features(self, standard: Tensor) -> Tensor:
        """Of rows of standardised inputs."""

    def adapt_to(self, inputs: Tensor) -> None:
        """Standardise as these rows of inputs ask. Indicators are only centred, lest a rare one loom large."""
        spread, indicator = inputs.std(0, correction=0), ((inputs == 0) | (inputs == 1)).all(0)
        self.centre, self.spread = inputs.mean(0), torch.where(indicator | (spread == 0), 0.5, spread)

    def standardised(self, inputs: Tensor) -> Tensor:
        return (inputs.to(self.centre) - self.centre) / self.spread

    def outputs(self, standard: Tensor) -> Tensor:
        return torch.addmm(self.bias, self.features(standard), self.head.T)

    def forward(self, *values: Tensor) -> Tensor:
        inputs = side_by_side(values, self.input_types)
        rows = self.standardised(inputs.reshape(-1, self.inputs))
        needs_gradient = torch.is_grad_enabled() and (rows.requires_grad or self.head.requires_grad)
        if needs_gradient or not rows.is_cpu or not len(rows):
            outputs = self.outputs(rows)
        else:
            padded = nn.functional.pad(rows, (0, 0, 0, -len(rows) % _ROWS_AT_ONCE))
            outputs = torch.cat([self.outputs(part) for part in padded.split(_ROWS_AT_ONCE)])[: len(rows)]
        return outputs.to(inputs.device, torch.float64).reshape(inputs.shape[:-1] + self.shape)

    def restore(self, arrays: Mapping[str, Any]) -> None:
        self.load_state_dict({name: torch.tensor(array, device="cpu") for name, array in arrays.items()})


def initialise(weight: Tensor, random: torch.Generator, gain: float = 1.0) -> None:
    with torch.no_grad():
        weight.normal_(0, gain / math.sqrt(weight.shape[-1]), generator=random)
