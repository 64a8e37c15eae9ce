"""An expression with kinks and jumps, as a smooth one whose pieces are picked by coins."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from scmlang.infer.inversion.pivot import Pivot
from scmlang.ir import algebra, build
from scmlang.ir.algebra import call
from scmlang.ir.nodes import Call, Dist, Expr, Noise, Ref, Select

_MOST_PIECES = 64


class Lifter:
    def __init__(self, pivot: Pivot, coin: Callable[[int], Expr], guard: Expr) -> None:
        self.pivot, self.network, self.coin, self.guard = pivot, pivot.network, coin, guard
        self.choices: list[tuple[Expr, Expr, Expr]] = []
        """Each finite expression, the coin that stands for it, and where it is read."""
        self._variables: dict[str, Expr] = {}
        self._coins: dict[tuple[Expr, Expr], Expr] = {}

    def lift(self, node: Expr, guard: Expr) -> Expr:
        if not self.pivot.moves(node):
            return node
        if isinstance(node, Noise):
            return self.lift(self.network.resolved(node), guard) if self.network.is_solved(node) else node
        if 0 < node.type.levels <= _MOST_PIECES and not node.type.shape and not isinstance(node, Dist):
            return self._picked(node, self.guard if isinstance(node, Ref) else guard)
        if isinstance(node, Ref):
            if node.name not in self._variables:
                body = self.network.variables[node.name].body
                assert body
                lifted = self.lift(body, self.guard)
                self._variables[node.name] = node if lifted is body else self.network.define(lifted)
            return self._variables[node.name]
        if isinstance(node, Call) and (pieces := _in_pieces(node)):
            node = pieces
        if not isinstance(node, Select):
            return build.with_args(node, [self.lift(arg, guard) for arg in node.args])
        selector = self.lift(node.selector, guard)
        guards = self.network.guards(guard, selector, len(node.branches))
        return build.with_args(node, [selector, *map(self.lift, node.branches, guards)])

    def _picked(self, node: Expr, guard: Expr) -> Expr:
        if (node, guard) not in self._coins:
            coin = self._coins[node, guard] = replace(self.coin(node.type.levels), type=node.type)
            self.choices.append((node, coin, guard))
        return self._coins[node, guard]


def _in_pieces(node: Call) -> Expr | None:
    first, *others = node.args
    match node.function:
        case "abs":
            return build.choice(call(">", first, 0), first, algebra.times(-1, first))
        case "sign":
            return algebra.minus(call(">", first, 0), call("<", first, 0))
        case "clip":
            return _in_pieces(build.call("min", build.call("max", first, others[0]), others[1]))
        case "min" | "max" if others:
            other = build.call(node.function, *others) if len(others) > 1 else others[0]
            return build.choice(call(">" if node.function == "max" else "<", first, other), first, other)
    return None
