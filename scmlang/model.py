"""The model that users hold: a thin front to everything else."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from scmlang import arguments
from scmlang.arguments import Action
from scmlang.compile.modules import Named, ParametricCPD, starting_parameters
from scmlang.compile.tensors import common_rows, run_on_tensors
from scmlang.errors import ScmError, Source
from scmlang.families.elementwise import lazy
from scmlang.files import PathLike
from scmlang.formats.models import read_model, write_model
from scmlang.infer.sampling import device_named
from scmlang.infer.simulation import Simulation
from scmlang.ir import build
from scmlang.ir.intervene import realize
from scmlang.ir.nodes import Const
from scmlang.ir.printer import show_name
from scmlang.ir.program import Program, Variable
from scmlang.ir.worlds import Worlds
from scmlang.seeds import row_count, seed_or_fresh
from scmlang.syntax.checker import read_program
from scmlang.syntax.fragments import Fragments

if TYPE_CHECKING:
    import networkx as nx
    import pandas as pd


def load(path: PathLike, *, set: Mapping[str, Any] | None = None) -> ProbabilisticModel:
    """Read a `.scm` or `.bif` file. `set` gives other values to params and consts."""
    return ProbabilisticModel(read_model(path, _overrides(set)))


def loads(text: str, *, set: Mapping[str, Any] | None = None) -> ProbabilisticModel:
    """Read a model from its text. `set` gives other values to params and consts."""
    if not isinstance(text, str):
        raise ScmError(f"loads takes a model's text, not {type(text).__name__}; for a file, use load")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return ProbabilisticModel(read_program(Source("<text>", text), _overrides(set)))


def _overrides(values: Mapping[str, Any] | None) -> list[Source]:
    return [
        Source("set", f"{show_name(name)} = {arguments.value_text(value)}") for name, value in (values or {}).items()
    ]


class ProbabilisticModel(nn.Module):
    """A structural causal model. Make one with `scmlang.load` or `scmlang.loads`."""

    def __init__(
        self, program: Program, base: ProbabilisticModel | None = None, supplied: Mapping[str, Tensor] | None = None
    ) -> None:
        super().__init__()
        self.program = program
        self._variables = realize(program)
        self._supplied: dict[str, Tensor] = {**(base._supplied if base else {}), **(supplied or {})}
        self.params: Named[nn.Parameter] = base.params if base else Named(starting_parameters(program.variables))
        tensors = self._tensors()

        def cpd(name: str) -> ParametricCPD:
            kept = base.cpds[name] if base else None
            return kept if kept and kept.holds_in(self._variables) else ParametricCPD(self._variables, name, tensors)

        self.cpds: Named[ParametricCPD] = Named({name: cpd(name) for name in self.variables})

    @lazy
    def variables(self) -> Mapping[str, Variable]:
        """Each variable's declaration, by name."""
        return MappingProxyType({name: each for name, each in self._variables.items() if each.visible})

    @lazy
    def graph(self) -> nx.DiGraph:
        """The causal graph, frozen. Each node has its `kind`."""
        from scmlang.graph.dag import causal_graph

        return causal_graph(self._variables)

    @lazy
    def _fragments(self) -> Fragments:
        return Fragments(self.program)

    @lazy
    def _simulation(self) -> Simulation:
        worlds = Worlds(self._variables)
        return Simulation(worlds, [worlds.actual])

    def _tensors(self) -> dict[str, Tensor]:
        return {**self.params, **self._supplied}

    def __getstate__(self) -> dict[str, Any]:
        derived = {name for name, member in vars(ProbabilisticModel).items() if isinstance(member, lazy)}
        return {name: value for name, value in super().__getstate__().items() if name not in derived}

    def sample(
        self,
        n: int | None = None,
        seed: int | None = None,
        *,
        dtype: Any = None,
        device: str | torch.device | None = None,
    ) -> pd.DataFrame:
        """`n` units, a row each. The seed, fresh unless given, is in the frame's `attrs["seed"]`."""
        rows = common_rows(self._supplied, None if n is None else row_count(n))
        if rows is None:
            raise ScmError("sample needs the number of rows")
        seed = seed_or_fresh(seed)
        frame = self._simulation.frame(rows, seed, self._tensors(), dtype, device_named(device))
        frame.attrs["seed"] = seed
        return frame

    def do(self, /, *actions: Action, **values: Any) -> ProbabilisticModel:
        """The model under an intervention, sharing this one's parameters.

        All arguments act together: `do(x=0)`, `do("x += 1")`, `do("ban")`, `do({"Ad Spend": 0})`.
        A tensor or an array sets a value for each row.
        """
        applied = self.program.applied
        settings, tensors = arguments.intervention([*actions, values], self._fragments, len(applied))
        return ProbabilisticModel(replace(self.program, applied=applied + (settings,) * bool(settings)), self, tensors)

    def forward(
        self, inputs: Mapping[str, Any] | None = None, *, n: int | None = None, seed: int | None = None
    ) -> dict[str, Tensor]:
        """Every variable's tensor, with gradients. The inputs take the place of their variables' mechanisms.

        An intervention outweighs an input for the same variable.
        """
        return run_on_tensors(
            self.program.variables, list(self.variables), inputs or {}, self._tensors(), n, seed, self.program.applied
        )

    def save(self, path: PathLike) -> None:
        """Write a `.scm` file, with the parameters' current values and any intervention in force."""
        if self._supplied:
            raise ScmError("a model whose intervention holds a tensor cannot be saved")
        write_model(self.program, path, self._moved_values())

    def _moved_values(self) -> dict[str, Const]:
        start = starting_parameters(self.program.variables)
        moved = {name: value.detach().cpu().double() for name, value in self.params.items()}
        for name, value in moved.items():
            type_ = self.program.variables[name].type
            if not all(map(type_.admits, value.flatten().tolist())):
                raise ScmError(f"the param `{name}` must be {type_.meaning}, but it is {value.tolist()}")
        return {
            name: build.array(value.flatten().tolist(), tuple(value.shape))
            for name, value in moved.items()
            if not torch.equal(value, start[name])
        }

    def draw(self, path: PathLike) -> None:
        """Write the graph as `.svg`, `.png`, `.pdf`, `.dot` or `.mmd` (Mermaid)."""
        from scmlang.graph import diagram, render

        render.save(diagram.diagram(self.program, self._moved_values()), path)

    def _repr_svg_(self) -> str | None:
        from scmlang.graph import diagram, render

        picture = diagram.diagram(self.program, self._moved_values())
        return render.render(picture, "svg").decode() if len(picture.edges) + len(picture.nodes) <= 2000 else None
