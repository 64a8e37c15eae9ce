"""Every root of a mechanism in one noise, found numerically for many units at once."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

import torch
from torch import Tensor

from scmlang.compile.evaluator import Evaluator
from scmlang.compile.operations import as_number
from scmlang.compile.plan import Plan
from scmlang.errors import Unanswerable
from scmlang.families import roots
from scmlang.infer.inversion.axis import CENTRE, POINT, REACH, UNKNOWN, Axis, Grid
from scmlang.infer.inversion.pivot import Pivot
from scmlang.infer.tally import CPU, Effort
from scmlang.ir import build
from scmlang.ir.nodes import Apply, Call, Const, Expr, Noise, Ref, Select, Supplied, walk
from scmlang.ir.program import Variable, depth_first

_MOST_NESTED = 2048
_FEW = 32
"""So few distinct inputs can afford a finer and wider grid."""
_BLOCK = 2**17
_SWINGS = 8
"""Ripples that lie more than so many times their own size from the wanted value hide no root."""
_GOLDEN = (3 - math.sqrt(5)) / 2


class SearchTooCoarse(Exception):
    """The search must be set up again with this effort."""

    def __init__(self, effort: Effort, title: str) -> None:
        self.effort, self.title = effort, title


class RootSearch:
    """Takes the wanted value, a slot, whether to search and the inputs; gives a score, a log weight and 0 if flat."""

    def __init__(self, pivot: Pivot, node: Expr, effort: Effort) -> None:
        self.effort, self.title = effort, pivot.network.title
        network = pivot.network
        inputs: dict[Expr, Ref] = {}
        variables: dict[str, Variable] = {}

        def local(each: Expr) -> Expr:
            if each == pivot.noise:
                return POINT
            if isinstance(each, Ref | Noise | Supplied) and not pivot.moves(each):
                return inputs.setdefault(each, Ref(each.type, (), f"\x00input {len(inputs)}"))
            return each

        def needs(name: str) -> list[str]:
            variable = network.variables[name]
            assert variable.body
            variables[name] = replace(variable, body=build.rewrite(network.resolved(variable.body), local))
            return [each for each in variables[name].reads if each in network.variables]

        output = network.name(node).name
        list(depth_first([output], needs))
        self.inputs, self.axis = list(inputs), Axis(variables)
        variables = self.axis.variables
        nodes = [each for variable in variables.values() if variable.body for each in walk(variable.body)]
        self.is_nested = any(isinstance(each, Apply) and isinstance(each.function, RootSearch) for each in nodes)
        self._recent: dict[bytes, Tensor] = {}
        self.has_cases = any(each.type.discrete and not isinstance(each, Const) for each in nodes)
        # A network is smooth, and has no period.
        kinds = set(map(type, nodes))
        is_smooth = Apply in kinds and not (self.is_nested or kinds & {Call, Select})
        self._fineness = 0.375 if is_smooth else 1.0
        self.names = [ref.name for ref in inputs.values()]
        self.plan = Plan(variables, [output], {UNKNOWN, *self.names})

    def __call__(self, wanted: Tensor, slot: Tensor, active: Tensor, *inputs: Tensor) -> Tensor:
        wanted, active, *given = torch.broadcast_tensors(wanted, active, *inputs)
        table = torch.stack([each.detach().reshape(-1) for each in (wanted, active, *given)])
        # Units often share their inputs: all the draws of one row may.
        key = functools.reduce(lambda key, row: (key ^ key >> 29) * 6364136223846793005 + row, table.view(torch.int64))
        distinct, which = key.unique(return_inverse=True)
        table = table[:, which.new_empty(len(distinct)).scatter_(0, which, torch.arange(len(which)))]
        if len(distinct) > _FEW:
            found = self._search(table, self.axis.grid(self.effort.root_grid * self._fineness, False))
        elif (text := table.numpy().tobytes()) in (recent := self._recent):
            found = recent[text]
        else:
            found = self._search(table, self.axis.grid(max(self.effort.root_grid, 32), True))
            self._recent = {text: found}
        return found[which.reshape(wanted.shape), slot.long()]

    def _search(self, table: Tensor, grid: Grid) -> Tensor:
        if self.is_nested and table.shape[1] > _MOST_NESTED:
            raise Unanswerable(
                f"the evidence on `{self.title}` needs one search for roots inside another, for too many units or draws"
            )
        found = table.new_zeros((table.shape[1], self.effort.root_slots, 3))
        size = max(1, _BLOCK // len(grid.points))
        for index in table[1].nonzero()[:, 0].split(size * 16):
            found[index] = self._slots(table[:, index], grid, size) if len(index) else 0
        return found

    def _residual(self, table: Tensor, score: Tensor) -> Tensor:
        """NaN where the mechanism has no value."""
        block = Evaluator(tuple(torch.broadcast_tensors(table[0], score)[0].shape), CPU)
        block.values.update(zip(self.names, table[2:], strict=True), **{UNKNOWN: score})
        ((_, value),) = self.plan.run(block, fill=False)
        residual = (as_number(value) - table[0]).expand(block.batch)
        return residual.masked_fill(block.faulty(), math.nan) if block.faults else residual

    def _slots(self, table: Tensor, grid: Grid, size: int) -> Tensor:
        slots = self.effort.root_slots
        values = torch.cat([self._residual(part[:, :, None], grid.points) for part in table.split(size, dim=1)])
        flat = _is_flat(values, table[0], grid)
        if flat.any() and not self.effort.flats:
            raise SearchTooCoarse(replace(self.effort, flats=True), self.title)
        unit, score, log_weight = self._roots(table, grid, values.masked_fill(flat[:, None], math.nan))
        counts = torch.bincount(unit, minlength=len(values))[:, None]
        if counts.max() > slots:
            raise SearchTooCoarse(replace(self.effort, root_slots=8 * slots), self.title)
        # Slots go round the roots, and each root's weight is shared among its slots.
        some = counts.clamp(min=1)
        turn = torch.arange(slots) % some
        at = (counts.cumsum(0) - counts + turn).masked_fill(counts == 0, len(unit))
        shares = ((slots - turn + some - 1) // some).double()
        log_weights = torch.cat([log_weight, log_weight.new_full((1,), -math.inf)])[at] + torch.log(slots / shares)
        scores = torch.cat([score, score.new_zeros(1)])[at]
        return torch.stack([scores, log_weights, (~flat[:, None]).double().expand_as(scores)], dim=-1)

    def _roots(self, table: Tensor, grid: Grid, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each root's unit, in order, and its score and log weight."""
        below, defined = values < 0, ~values.isnan()
        unit, cell = ((below[:, 1:] != below[:, :-1]) & defined[:, 1:] & defined[:, :-1]).nonzero(as_tuple=True)
        brackets = [
            (unit, grid.points[cell], grid.points[cell + 1]),
            self._turns(table, grid, values),
            self._edges(table, grid, values, defined),
        ]
        unit, low, high = (torch.cat(part) for part in zip(*brackets, strict=True))
        order = unit.argsort(stable=True)
        unit, low, high, own = unit[order], low[order], high[order], table[:, unit[order]]
        if not len(unit):
            return unit, low, high
        at_low, at_high = self._residual(own, low), self._residual(own, high)
        sign = torch.where(at_low < at_high, 1.0, -1.0) / torch.minimum(at_low.abs(), at_high.abs()).clamp(
            1e-300, 1e300
        )
        root = roots.solve(lambda x, index: sign[index] * self._residual(own[:, index], x), low, high, 1e-13)
        with torch.enable_grad():
            point = root.clone().requires_grad_()
            residual = self._residual(own, point)
            slope = torch.autograd.grad(residual.sum(), point)[0].abs() if residual.requires_grad else 0 * root
        miss = residual.detach().abs()
        # The sign also turns at a jump or a pole.
        true = (miss <= 1e-9 * (slope + own[0].abs())) & (miss <= torch.maximum(at_low.abs(), at_high.abs()))
        score, log_density = self.axis.score_and_log_density(root)
        log_weight = log_density - torch.log(slope.clamp(min=1e-100))
        near = score.abs() <= REACH
        true &= near | (torch.bincount(unit[true & near], minlength=table.shape[1])[unit] == 0)
        return unit[true], score[true], log_weight[true]

    def _turns(self, table: Tensor, grid: Grid, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Brackets for pairs of roots that lie between points of the grid, about a peak or a trough."""
        steps = values.diff()
        turning = steps[:, 1:] * steps[:, :-1] < 0
        unit, cell = turning.nonzero(as_tuple=True)
        height, step = values[unit, cell + 1], steps[unit, cell]
        swing = torch.maximum(step.abs(), steps[unit, cell + 1].abs())
        real = swing > 1e-9 * (height.abs() + table[0, unit].abs())
        central = real & (grid.scores[cell].abs() < CENTRE - 1) & (height.abs() < _SWINGS * swing)
        places = (unit * len(grid.points) + cell)[central]
        if (places[3:] - places[:-3] <= 6).any():
            raise SearchTooCoarse(replace(self.effort, root_grid=8 * self.effort.root_grid), self.title)
        toward_zero = real & (step * height < 0)
        unit, cell, sign = unit[toward_zero], cell[toward_zero], height[toward_zero].sign()
        own, low, best, high = table[:, unit], grid.points[cell], grid.points[cell + 1], grid.points[cell + 2]
        least = height[toward_zero].abs()
        for _ in range(60 if len(unit) else 0):
            right = high - best > best - low
            trial = best + _GOLDEN * torch.where(right, high - best, low - best)
            value = sign * self._residual(own, trial)
            better = value < least
            dropped = torch.where(better, best, trial)
            low, high = torch.where(better == right, dropped, low), torch.where(better == right, high, dropped)
            best, least = torch.where(better, trial, best), torch.where(better, value, least)
        crossed = least <= 1e-15 * own[0].abs().clamp(min=1e-10)
        unit, cell, best = unit[crossed], cell[crossed], best[crossed]
        return unit.repeat(2), torch.cat([grid.points[cell], best]), torch.cat([best, grid.points[cell + 2]])

    def _edges(self, table: Tensor, grid: Grid, values: Tensor, defined: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Brackets for roots between the last point of the grid that has a value and the end of the domain."""
        unit, cell = (defined[:, 1:] != defined[:, :-1]).nonzero(as_tuple=True)
        last = cell + defined[unit, cell + 1]
        own, inside, outside = table[:, unit], grid.points[last], grid.points[2 * cell + 1 - last]
        for _ in range(60 if len(unit) else 0):
            middle = (inside + outside) / 2
            fine = ~self._residual(own, middle).isnan()
            inside, outside = torch.where(fine, middle, inside), torch.where(fine, outside, middle)
        crossed = (self._residual(own, inside) < 0) != (values[unit, last] < 0) if len(unit) else unit.bool()
        return (
            unit[crossed],
            torch.minimum(inside, grid.points[last])[crossed],
            torch.maximum(inside, grid.points[last])[crossed],
        )


def _is_flat(residuals: Tensor, wanted: Tensor, grid: Grid) -> Tensor:
    """Whether the mechanism ignores the noise, but for rounding, or else holds the wanted value over a stretch."""
    size = wanted.abs()[:, None]
    holds = (residuals.diff().abs() <= 1e-14 * size) & (residuals[:, 1:].abs() <= 1e-13 * size)
    central = residuals[:, grid.scores.abs() < 4]
    steps = central.diff()
    spread = central.nan_to_num(-math.inf).amax(1) - central.nan_to_num(math.inf).amin(1)
    jitters = (steps[:, 1:] * steps[:, :-1] <= 0).sum(1) * 4 > steps.isfinite().sum(1).clamp(min=4)
    rounding = jitters & (spread <= 1e-8 * size[:, 0].clamp(min=1e-4))
    return rounding | (holds[:, 2:] & holds[:, 1:-1] & holds[:, :-2]).any(1)
