"""The torch modules of a model: its parameters, and a CPD for each variable."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Generic, TypeVar
from urllib.parse import quote

import torch
from torch import Tensor, nn

from scmlang.compile.evaluator import Evaluator
from scmlang.compile.tensors import run_on_tensors
from scmlang.errors import ModelError, ScmError, listing
from scmlang.formats.weights import fitted_nets, layout_of
from scmlang.ir import build
from scmlang.ir.fold import fold
from scmlang.ir.nodes import Apply, Const, Expr, Learned, Net, Supplied
from scmlang.ir.printer import show_variable
from scmlang.ir.program import Program, StoredNet, Variable, Variables, ancestry, depth_first, parents
from scmlang.ir.tabulate import tabulate
from scmlang.nets import NETWORKS

Member = TypeVar("Member", bound=nn.Module | nn.Parameter)


class Named(nn.Module, Mapping[str, Member], Generic[Member]):
    """Modules or parameters under users' names, which torch's own containers would not all allow."""

    __hash__ = nn.Module.__hash__
    __eq__ = object.__eq__

    def __init__(self, members: Mapping[str, Member]) -> None:
        super().__init__()
        self._keys: dict[str, str] = {}
        for name, member in members.items():
            key = name if name.isidentifier() else quote(name, safe="[] ").replace(".", "%2E")
            self._keys[name] = key = key + "%" * hasattr(self, key)
            if isinstance(member, nn.Parameter):
                self._parameters[key] = member
            elif isinstance(member, nn.Module):
                self._modules[key] = member

    def __getitem__(self, name: str) -> Member:
        return getattr(self, self._keys[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def starting_parameters(variables: Variables) -> dict[str, nn.Parameter]:
    """A tensor for each `param` that has a value."""
    known: dict[str, Expr] = {}
    found = {}
    for variable in ancestry(variables, (name for name, each in variables.items() if each.constant)):
        body = variable.body
        if not isinstance(body, Learned):
            assert body
            known[variable.name] = fold(body, known)
        elif body.args:
            start = tabulate(fold(body.args[0], known))
            block = Evaluator((), torch.device("cpu"), variable=variable)
            tensor = block.as_declared(block.number(start), variable)
            block.raise_fault()
            found[body.key] = nn.Parameter(tensor.expand(variable.type.shape).clone())
    return found


def stored_nets(program: Program) -> dict[str, nn.Module]:
    """A module for each fitted network, by key."""
    nets: dict[str, nn.Module] = {}
    for node in fitted_nets(program):
        nets[node.key] = net = NETWORKS[node.kind](node)
        try:
            net.restore(program.stored[node.stored or ""].arrays)
        except (KeyError, RuntimeError):
            raise ModelError.at(node.span, "the stored weights do not fit this network") from None
    return nets


def frozen(nets: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Copies as the engines need them: on the CPU, in float64, and with no gradients of their own."""
    return {key: copy.deepcopy(net).to("cpu", torch.float64).requires_grad_(False).eval() for key, net in nets.items()}


def as_stored(node: Net, net: nn.Module) -> StoredNet:
    arrays = {name: tensor.detach().cpu().double().contiguous().numpy() for name, tensor in net.state_dict().items()}
    return StoredNet(layout_of(node), arrays)


def bound(variables: Variables, nets: Mapping[str, nn.Module], blanks: Mapping[str, Const] | None = None) -> Variables:
    """The variables, ready to run. One that is not wholly fitted has no mechanism."""
    values = blanks or {}

    def rule(node: Expr) -> Expr:
        if isinstance(node, Net):
            return Apply(node.type, node.args, nets[node.key], span=node.span)
        return values[node.key] if isinstance(node, Learned) else node

    def runnable(variable: Variable) -> Variable:
        if variable.body and all(node.key in nets or node.key in values for node in variable.learned):
            return replace(variable, body=build.rewrite(variable.body, rule))
        listed = tuple(name for name in variable.inputs if not variables[name].constant)
        return replace(variable, body=None, listed_parents=listed, unfitted=True)

    changed = {name: runnable(variable) for name, variable in variables.items() if variable.learned}
    return {**variables, **changed} if changed else variables


class ParametricCPD(nn.Module):
    """One variable's mechanism: a function of its parents and its noise."""

    def __init__(
        self, variables: Variables, name: str, tensors: Mapping[str, Tensor], nets: Mapping[str, nn.Module]
    ) -> None:
        super().__init__()
        self.variable = variables[name]
        self.parents = parents(variables, name)
        own = depth_first([name], lambda at: variables[at].reads if at == name or not variables[at].visible else ())
        self._variables = {each: variables[each] for each in own}
        steps = [each for each in self._variables.values() if each.name == name or not each.visible]
        own_nets = {node.key: nets[node.key] for each in steps for node in each.learned if node.key in nets}
        self.nets = Named(own_nets) if own_nets else None
        keys = [
            body.key
            for body in (each.body for each in steps)
            if isinstance(body, Learned | Supplied) and body.key in tensors
        ]
        self._supplied = {key: tensors[key] for key in keys if not isinstance(tensors[key], nn.Parameter)}
        learned = {key: tensor for key in keys if isinstance(tensor := tensors[key], nn.Parameter)}
        self.params = Named(learned) if learned else None

    def holds_in(self, variables: Variables) -> bool:
        """Whether it is also the CPD of a model with these variables."""
        name = self.variable.name
        return all(
            variables[each] is own if each == name or not own.visible else variables[each].type == own.type
            for each, own in self._variables.items()
        )

    def forward(
        self, parents: Mapping[str, Any] | None = None, *, n: int | None = None, seed: int | None = None
    ) -> Tensor:
        """A value for each row of the parents' tensors, or `n` values if it has no parents."""
        name, parents = self.variable.name, parents or {}
        read = [each for each in self._variables.values() if each.visible and each.name != name]
        if missing := [each.name for each in read if each.name not in parents]:
            raise ScmError(f"`{name}` needs the values of {listing(missing)}")
        variables = bound(self._variables | {each.name: replace(each, body=None) for each in read}, self.nets or {})
        inputs = {each.name: parents[each.name] for each in read}
        return run_on_tensors(variables, [name], inputs, {**self._supplied, **(self.params or {})}, n, seed)[name]

    def extra_repr(self) -> str:
        first, *rest = show_variable(self.variable).splitlines()
        return first + " ... }" * bool(rest)
