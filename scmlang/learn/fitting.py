"""From a model and a table to the fitted model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from scmlang.compile.modules import as_stored
from scmlang.errors import ModelError, listing
from scmlang.families.elementwise import lazy
from scmlang.formats.models import with_numbers
from scmlang.ir import build
from scmlang.ir.nodes import Const, Match, Net, Undefined, walk
from scmlang.ir.printer import show_name
from scmlang.ir.program import Program
from scmlang.learn.estimation import Settings
from scmlang.learn.learner import Finding, Learner
from scmlang.learn.observations import reals
from scmlang.learn.preparing import Prepared
from scmlang.learn.report import Coefficient, FitReport, Mechanism
from scmlang.learn.solution import Solution
from scmlang.learn.uncertainty import Uncertainty
from scmlang.nets import Network
from scmlang.syntax.editing import Editor

SIMULATION_ONLY = "The error is simulation error only. For the uncertainty that the data leave, use `query --fit`."
_LARGEST_ARRAY = 64
"""A bare array up to this size gets a mechanism for each component."""


class Fitting:
    """A solution, in the terms of the user's own text."""

    def __init__(self, prepared: Prepared, settings: Settings, *, roots_matter: bool = True) -> None:
        self.settings, self.data, program = settings, prepared.observations, _with_array_mechanisms(prepared)
        self.solution = solution = Solution(program, prepared, settings, roots_matter=roots_matter)
        self.choices, self.estimation, self.roots = solution.choices, solution.estimation, solution.roots
        self.learners, self.uncertainties = solution.learners, solution.uncertainties
        editor = Editor(program)
        self._keys = self.choices.write(editor)
        self._close_matches(editor)
        self.template = editor.checked()
        """With every mechanism, and a blank for every number."""
        self._require_learnt()

    def _close_matches(self, editor: Editor) -> None:
        """A match on a bare variable need not cover every case, until that has a type."""
        types = {name: self.choices.column(name).type for name in self.choices.bare}
        for name, variable in editor.program.variables.items() if types else ():
            for node in walk(variable.body) if variable.body else ():
                if isinstance(node, Match) and (span := node.branches[-1].span) and span.text != "undefined":
                    cells = math.prod(types.get(getattr(each, "name", ""), each.type).levels for each in node.subjects)
                    written = set(node.patterns[:-1])
                    is_covered = 0 < cells <= len(written) or node.patterns[-1] in written
                    if isinstance(node.branches[-1], Undefined) and not is_covered:
                        editor.close_match(name, span)

    def _require_learnt(self) -> None:
        values, nets = self.numbers()
        for name, variable in self.template.variables.items():
            lacks_value = variable.role == "param" and name not in values and not (variable.body and variable.body.args)
            if lacks_value or any(node.key not in values and node.key not in nets for node in variable.learned):
                message = f"no column depends on `{name}`, so it cannot be fitted"
                raise ModelError.at(variable.span, message, "give it numbers, or a column")

    def _natural(self, learner: Learner, rounded: bool) -> list[float]:
        values = learner.natural(learner.point).tolist()
        if not rounded:
            return values
        # A probability that was on its way to 0 or 1 gets there.
        nothing = min(1e-3 / self.data.total, 1e-6)
        for at, (value, unknown) in enumerate(zip(values, learner.unknowns.values(), strict=True)):
            if unknown.link in ("share", "logit") and min(value, 1 - value) < nothing:
                values[at] = float(round(value))
        uncertainty = self._uncertainty_of.get(learner)
        for digits in (8, 11, 14):
            short = [float(f"{value:.{digits}g}") for value in values]
            if uncertainty and uncertainty.is_slight(learner, reals(short) - reals(values)):
                return short
        return values

    @lazy
    def _uncertainty_of(self) -> Mapping[Learner, Uncertainty]:
        return {learner: each for each in self.uncertainties for learner in each.learners}

    def numbers(self, *, rounded: bool = False) -> tuple[dict[str, Const], dict[str, Network]]:
        """The template's params, blanks and networks, at the learners' current points."""
        found: dict[str, dict[int, float]] = {}
        nets: dict[str, Network] = {}
        for learner in self.learners:
            for unknown, value in zip(learner.unknowns.values(), self._natural(learner, rounded), strict=True):
                found.setdefault(self._keys.get(unknown.key, unknown.key), {})[unknown.position] = value
            nets |= {self._keys.get(key, key): net for key, net in learner.networks(learner.point).items()}
        values = {}
        for key, own in found.items():
            shape = self._shapes[key]
            rest = (self.solution.unknowns.get(f"{key}#{at}") for at in range(math.prod(shape)))
            values[key] = build.array(
                [own.get(at, (each and each.start) or 0.0) for at, each in enumerate(rest)], shape
            )
        return values, nets

    @lazy
    def _shapes(self) -> Mapping[str, tuple[int, ...]]:
        variables = self.template.variables.values()
        params = {each.name: each.type.shape for each in variables if each.role == "param"}
        return params | {node.key: node.type.shape for each in variables for node in each.learned}

    @lazy
    def findings(self) -> list[Finding]:
        found = [*self.estimation.findings, *(own for each in self.uncertainties for own in each.findings)]
        if self.solution.dependent:
            pairs = listing((f"`{one}` and `{other}`" for one, other in self.solution.dependent), 6, "; ")
            text = (
                f"The graph takes these roots as independent, but in the data they are not: {pairs}. "
                "Join them by an edge, or use `query --fit`, which takes the roots from the rows."
            )
            found.append(Finding("dependent roots", self.solution.dependent[0][0], text))
        return found

    @lazy
    def chosen(self) -> dict[str, str]:
        trials = self.choices.trials
        return {name: (trials[name].written or trials[name].form).about for name in self.choices.bare}

    def program(self) -> Program:
        values, nets = self.numbers(rounded=True)
        nodes = {
            node.key: node
            for each in self.template.variables.values()
            for node in each.learned
            if isinstance(node, Net)
        }
        remarks = [
            SIMULATION_ONLY,
            *(each.text for each in self.findings if each.kind in ("undetermined", "collinear")),
        ]
        return with_numbers(
            self.template, values, {key: as_stored(nodes[key], net) for key, net in nets.items()}, remarks
        )

    def report(self) -> FitReport:
        data, estimation, place = (
            self.data,
            self.estimation,
            {name: at for at, name in enumerate(self.template.variables)},
        )
        mechanisms = []
        for name, owner in self.choices.owners.items():
            trial = self.choices.trials.get(name)
            if name in estimation.variables and (
                trial or owner.learned or any(each in self._shapes for each in owner.reads)
            ):
                mechanisms.append(Mechanism(name, data.tally(estimation.pattern.active(name)), self.chosen.get(name)))
        owners = self.choices.owners
        estimates = sorted(
            self._coefficients(),
            key=lambda each: place[owners[each.variable].name if each.variable in owners else each.variable],
        )
        return FitReport(data.tally(None), data.incomplete, mechanisms, estimates, self.findings, estimation.histories)

    def _coefficients(self) -> Iterator[Coefficient]:
        for uncertainty in self.uncertainties:
            errors = iter(uncertainty.errors().tolist())
            for learner in uncertainty.learners:
                for unknown, value, error in zip(
                    learner.unknowns.values(), self._natural(learner, True), errors, strict=False
                ):
                    if learner in self.learners:
                        yield Coefficient(unknown.owner, unknown.title, value, error)


def _with_array_mechanisms(prepared: Prepared) -> Program:
    editor = Editor(prepared.program)
    for name, variable in prepared.program.variables.items():
        if variable.body is None and variable.type.size > _LARGEST_ARRAY:
            mean = f"linear({', '.join(map(show_name, variable.inputs))})" if variable.inputs else "?"
            texts = {
                "bool": f"Bernoulli(logit={mean})",
                "int": f"Poisson(exp({mean}))",
                "positive": f"LogNormal({mean}, ?)",
            }
            own = (
                "Normal(0, 1)" if variable.role != "endogenous" else texts.get(variable.type.kind, f"Normal({mean}, ?)")
            )
            editor.set_mechanism(name, f"~ {own}")
    return editor.checked()


def has_unknowns(program: Program) -> bool:
    return program.source is None or any(
        each.body is None or each.learned or each.role == "param" for each in program.variables.values()
    )
