"""What `fit` learns: `?`, `linear` and the networks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from scmlang import limits
from scmlang.errors import Span
from scmlang.ir import build
from scmlang.ir.nodes import Const, Expr, Learned, Net
from scmlang.ir.types import REAL, Shape
from scmlang.syntax import expressions, references
from scmlang.syntax.scope import Place, Scope, each
from scmlang.syntax.tree import Tree
from scmlang.syntax.typing_rules import same_shape

NETS = {"mlp": (64, 64), "kernel": ()}
"""Each kind, with its hidden layers unless others are given."""


def _key(tree: Tree, scope: Scope) -> str:
    if scope.blanks is None:
        what = tree.word if tree.data == "call" else "?"
        raise scope.error(tree, f"`{what}` is fitted to data, so it can stand only in a variable's own mechanism")
    return scope.blanks.take()


def _blank(tree: Tree, scope: Scope, shape: Shape) -> Learned:
    scope.spend(tree, REAL.shaped(shape).size // 8)
    return Learned(REAL.shaped(shape), (), _key(tree, scope), span=scope.span(tree))


def takes_width(tree: Tree) -> bool:
    """Whether it has a `?`, a `linear` or a network whose shape comes from the place where it stands."""
    if tree.data == "hole" or (tree.data == "call" and tree.word in ("linear", *NETS)):
        return True
    inner = tree.data != "vector" and not (tree.data == "call" and tree.word in ("dot", "sum"))
    return inner and any(takes_width(child) for child in tree.children if isinstance(child, Tree))


def hole(tree: Tree, scope: Scope, place: Place) -> Expr:
    return _blank(tree, scope, scope.width)


def linear(tree: Tree, scope: Scope) -> Expr:
    if keyword := tree.find("keyword"):
        raise scope.error(keyword, "`linear` takes its terms by position")
    span = scope.span(tree)
    terms = [term for own in each(tree.children[1:], lambda child: _terms(child, scope.for_scalars())) for term in own]

    def total(shape: Shape) -> Expr:
        parts = [_blank(tree, scope, shape), *(_weighed(term, tree, scope, shape) for term in terms)]
        return build.weighted(parts, [1.0] * len(parts), span)

    if not scope.relative:
        return total(scope.width)
    # Only differences between logits matter, so the first label's is 0.
    return build.vector([build.number(0), *(total(()) for _ in range(scope.width[-1] - 1))], span)


def _weighed(term: Expr, tree: Tree, scope: Scope, shape: Shape) -> Expr:
    if not term.type.shape:
        return build.product([_blank(tree, scope, shape), term])
    flat = term if len(term.type.shape) == 1 else build.call("flatten", term)
    return build.call("dot", _blank(tree, scope, shape + flat.type.shape), flat)


def _terms(tree: Tree, scope: Scope) -> list[Expr]:
    """One term, or one for each label after the first of each labelled factor."""
    if tree.data != "product" or any(symbol != "*" for symbol in tree.children[1::2]):
        return _indicators(expressions.check(tree, scope))
    factors = each(tree.children[::2], lambda child: _indicators(expressions.check(child, scope)))
    scope.spend(tree, math.prod(map(len, factors)) * len(factors))
    same_shape([factor[0] for factor in factors if factor], scope)
    return [build.product(own) for own in itertools.product(*factors)]


def _indicators(node: Expr) -> list[Expr]:
    if node.type.kind != "label":
        return [node]
    if not node.type.labels:
        # Until the data give the labels, this keeps the variable among the parents.
        return [build.call("==", node, node)]
    return [build.call("==", node, Const(node.type, (), (float(code),))) for code in range(1, node.type.levels)]


def net(tree: Tree, scope: Scope) -> Expr:
    kind, hidden, stored = tree.word, NETS[tree.word], None
    options = ["hidden", "id"] if hidden else ["id"]
    for keyword in tree.all("keyword"):
        value = keyword.children[-1]
        if keyword.word not in options:
            names = " and ".join(f"`{name}=`" for name in options)
            raise scope.error(keyword.children[0], f"`{kind}` has no argument `{keyword.word}`", f"it takes {names}")
        if keyword.word == "hidden":
            hidden = _layers(value, scope)
        elif value.data == "string":
            stored = value.word
        else:
            raise scope.error(value, "an id is the quoted text that `fit` writes", "delete it, and fit again")
    trees = [child for child in tree.children[1:] if child.data != "keyword"]
    if not trees:
        raise scope.error(tree, f"`{kind}` needs at least one input", "for a plain number, write `?`")
    inputs = each(trees, lambda child: expressions.check(child, scope.for_scalars()))
    span = scope.span(tree)
    _require_modest(inputs, hidden, scope, span)
    return Net(REAL.shaped(scope.width), tuple(inputs), kind, _key(tree, scope), hidden, stored, span=span)


def _layers(tree: Tree, scope: Scope) -> tuple[int, ...]:
    sizes = tree.children if tree.data == "vector" else [tree]
    layers = tuple(references.whole_number(size, scope, "a layer's size") for size in sizes)
    if min(layers) < 1:
        raise scope.error(tree, "a layer needs at least one unit")
    return layers


def _require_modest(inputs: Sequence[Expr], hidden: Sequence[int], scope: Scope, span: Span) -> None:
    sizes = [sum(len(each.type.labels) or each.type.size for each in inputs), *hidden, REAL.shaped(scope.width).size]
    if sum(first * second for first, second in itertools.pairwise(sizes)) > limits.NET_WEIGHTS or len(hidden) > 100:
        raise scope.error(span, f"a network may have at most {limits.NET_WEIGHTS:,} weights, in 100 layers")
