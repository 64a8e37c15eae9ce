"""The line along which roots are sought: a noise's score, or the one draw that it makes."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scmlang.compile.evaluator import Evaluator
from scmlang.infer.inversion.pivot import atoms
from scmlang.infer.tally import CPU
from scmlang.ir import algebra, build
from scmlang.ir.nodes import Const, Draw, Expr, Ref, walk
from scmlang.ir.program import Variables
from scmlang.ir.types import REAL

UNKNOWN = "\x00unknown"
CENTRE, REACH, _FAR = 7.0, 38.0, 1e4
POINT = Ref(REAL, (), UNKNOWN)


class Grid(NamedTuple):
    scores: Tensor
    points: Tensor


class Axis:
    """Searching among a draw's values spares its quantile, which can cost more than all the rest of a mechanism."""

    def __init__(self, variables: Variables) -> None:
        nodes = [node for each in variables.values() if each.body for node in walk(each.body)]
        draws = [node for node in nodes if isinstance(node, Draw) and node.ranks == (POINT,) and _is_fixed(node)]
        is_sole = len(set(draws)) == 1 and len(draws) == nodes.count(POINT)
        self.draw = draws[0] if is_sole else build.draw(algebra.STANDARD_NORMAL, POINT)
        self.variables = {
            name: replace(each, body=build.rewrite(each.body, self._as_point)) if is_sole and each.body else each
            for name, each in variables.items()
        }
        self._grids: dict[tuple[float, bool], Grid] = {}

    def _as_point(self, node: Expr) -> Expr:
        return POINT if isinstance(node, Draw) and node == self.draw else node

    def grid(self, fineness: float, far: bool) -> Grid:
        if (fineness, far) not in self._grids:
            centre = np.arange(-CENTRE, CENTRE, 1 / (14 * fineness))
            tail = np.concatenate(
                [np.arange(CENTRE, REACH, 0.5 / min(fineness, fineness**2)), np.geomspace(REACH + 1, _FAR, 12 * far)]
            )
            even = np.concatenate([-tail[:0:-1], centre, tail])
            # Uneven steps, so that no wave can keep step with them.
            scores = torch.from_numpy(even + np.random.default_rng(0).uniform(0, 0.6, len(even)) / (14 * fineness))
            points = _value(self.draw, scores)
            distinct = (points.abs() < 1e150) & (points.diff(prepend=points[:1] - torch.inf) > 0)
            self._grids[fineness, far] = Grid(scores[distinct], points[distinct])
        return self._grids[fineness, far]

    def score_and_log_density(self, points: Tensor) -> tuple[Tensor, Tensor]:
        score, log_density = (algebra.measure(each, self.draw.dist, POINT) for each in ("score", "log_density"))
        return _value(score, points), _value(log_density, points)


def _is_fixed(draw: Draw) -> bool:
    return not atoms(draw.dist) and all(isinstance(node, Const) for node in walk(draw.dist) if not node.args)


def _value(node: Expr, points: Tensor) -> Tensor:
    return Evaluator(tuple(points.shape), CPU, values={UNKNOWN: points}).number(node)
