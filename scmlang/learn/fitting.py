"""From a model and a table to the fitted model."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping

from scmlang.compile.modules import as_stored
from scmlang.errors import ModelError, listing
from scmlang.families.elementwise import lazy
from scmlang.formats.models import with_numbers
from scmlang.infer import parallel
from scmlang.ir import build
from scmlang.ir.nodes import Const, Match, Net, Undefined, walk
from scmlang.ir.printer import show_name
from scmlang.ir.program import Program, Variable, ancestry
from scmlang.learn.choice.choices import Choices
from scmlang.learn.choice.trials import Trial
from scmlang.learn.dependence import dependent_pairs
from scmlang.learn.equations import with_implied
from scmlang.learn.estimation import Estimation, Settings
from scmlang.learn.gaps.guesses import filled, guessed
from scmlang.learn.gaps.pattern import Pattern
from scmlang.learn.learner import Finding, Learner
from scmlang.learn.learners import learn, learner_for
from scmlang.learn.observations import generator, reals
from scmlang.learn.preparing import Prepared
from scmlang.learn.report import Coefficient, FitReport, Mechanism
from scmlang.learn.smooth import Smooth
from scmlang.learn.table import Table
from scmlang.learn.uncertainty import OfSmooth, OfTable, Uncertainty
from scmlang.learn.unknowns import numbered
from scmlang.nets import Network
from scmlang.syntax.editing import Editor

SIMULATION_ONLY = "The error is simulation error only. For the uncertainty that the data leave, use `query --fit`."
_ENOUGH_ROWS = 30
_LARGEST_ARRAY = 64
"""A bare array up to this size gets a mechanism for each component."""


class Fitting:
    def __init__(self, prepared: Prepared, settings: Settings, *, roots_matter: bool = True) -> None:
        """Unless the `roots_matter`, a bare root with a whole column gets the simplest mechanism."""
        self.settings, self.data, program = settings, prepared.observations, _with_array_mechanisms(prepared)
        variables, self.unknowns = numbered(program.variables)
        self.observations = observations = with_implied(variables, self.data)
        self.choices = Choices(
            program,
            variables,
            with_implied(variables, prepared.whole) if prepared.whole else observations,
            prepared.unordered,
            settings,
        )
        self.roots = [
            name
            for name, each in self.choices.owners.items()
            if name in self.data.columns and not self._has_parents(each)
        ]
        self.dependent = dependent_pairs(observations, {name: variables[name].type for name in self.roots})
        self._helpers: dict[str, Trial] = {}
        self._beside: list[Uncertainty] = []
        self.estimation = self._estimated(
            [] if roots_matter else [name for name in self.roots if observations.is_whole(name)]
        )
        self.learners = list(
            dict.fromkeys(each for name, each in self.estimation.learners.items() if name not in self._helpers)
        )
        self._fit_helped_roots()
        self.uncertainties = [*self.estimation.uncertainties(), *self._beside]
        editor = Editor(program)
        self._keys = self.choices.write(editor)
        self._close_matches(editor)
        self.template = editor.checked()
        """With every mechanism, and a blank for every number."""
        self._require_learnt()

    def _has_parents(self, variable: Variable) -> bool:
        variables = self.choices.program.variables
        return any(not variables[name].constant for name in variable.inputs) or bool(
            variable.body and not variable.noises
        )

    def _estimate(self) -> Estimation:
        trials = self.choices.trials | self._helpers
        variables = self.choices.working() | {
            name: each.learner.variables[name] for name, each in self._helpers.items()
        }
        variables = {each.name: each for each in ancestry(variables, variables)}
        unknowns = self.unknowns | {key: own for each in trials.values() for key, own in each.learner.unknowns.items()}
        started = {
            name: each.learner
            for name, each in trials.items()
            if all(own in self.observations.columns for own in (name, *variables[name].reads))
        }
        return Estimation(variables, unknowns, self.observations, started, self.settings).run(trials)

    def _estimated(self, plain: Collection[str]) -> Estimation:
        """Whole rows may be a biased few. So where cells are hidden, a plain mechanism stands unless the imputed rows refute it."""
        choices, observations = self.choices, self.observations
        pattern = Pattern(choices.working(), observations)
        touched = [name for name in choices.targets if pattern.members(name) and pattern.gappy(name).any()]
        sources = dict.fromkeys(choices.targets, observations)
        rough = [name for name in touched if not self._has_whole_rows(name)]
        if rough:
            guess, random = guessed(choices.working(), observations), generator(0)
            sources |= dict.fromkeys(
                rough, guess.with_columns({name: filled(guess.columns[name], random) for name in sorted(guess.gaps)})
            )
        choices.choose(sources, {*plain, *touched})
        self._help_roots(pattern)
        estimation = self._estimate()
        open_ = [
            name
            for name in touched
            if all(each in observations.columns for each in choices.parents(name)) and not self._is_settled(name)
        ]
        if not open_:
            return estimation
        imputed = estimation.imputed(generator(self.settings.seed))

        def second_thought(name: str) -> Trial | None:
            trial = choices.best(name, imputed, False)
            if trial.form.text == choices.trials[name].form.text or trial.values != choices.trials[name].values:
                return None
            return trial if name in rough or not choices.parents(name) else choices.best(name, observations, False)

        changed = {
            name: trial for name, trial in zip(open_, parallel.in_order(second_thought, open_), strict=True) if trial
        }
        choices.trials |= {
            name: trial for name, trial in changed.items() if trial.values == choices.trials[name].values
        }
        return self._estimate() if changed else estimation

    def _is_settled(self, name: str) -> bool:
        return isinstance(self.choices.trials[name].learner, Table) or not self.choices.trials[name].blanks

    def _has_whole_rows(self, name: str) -> bool:
        observations, parents = self.observations, self.choices.parents(name)
        if not all(each in observations.columns for each in parents):
            return False
        return observations.cases(name, parents).total >= min(_ENOUGH_ROWS + 3 * len(parents), observations.total / 2)

    def _help_roots(self, pattern: Pattern) -> None:
        """While its missing cells are integrated out, a root may read the roots that it depends on."""
        order = (
            sorted(self.roots, key=lambda name: int(self.observations.unknown(name).sum())) if pattern.hidden else []
        )
        for at, name in enumerate(order):
            related = [one if other == name else other for one, other in self.dependent if name in (one, other)]
            parents = [each for each in related if each in order[:at]][:8]
            variable = self.choices.variables[name]
            is_own = variable.body is None or (variable.learned and not self.choices.owners[name].reads)
            if (
                name in pattern.hidden
                and parents
                and is_own
                and self.observations.cases(name, parents).total >= _ENOUGH_ROWS
            ):
                self._helpers[name] = self.choices.best(name, self.observations, True, parents)

    def _fit_helped_roots(self) -> None:
        imputed = (
            self.estimation.imputed(generator(self.settings.seed), self.roots) if self._helpers else self.observations
        )
        for name in self._helpers:
            cases, trial = {name: imputed.cases(name, ())}, self.choices.trials.get(name)
            learner = trial.learner if trial else learner_for([self.choices.variables[name]], self.unknowns)
            if trial:
                learner.improve(cases)
            else:
                learn(learner, cases, self.settings.training, self.settings.seed)
            self.learners.append(learner)
            if isinstance(learner, Smooth):
                self._beside.append(OfSmooth(learner, cases, imputed.are_counts, chosen=True))
            elif isinstance(learner, Table):
                self._beside.append(OfTable(learner))

    def _close_matches(self, editor: Editor) -> None:
        """A match on a bare variable need not cover every case, until that has a type."""
        for name, variable in editor.program.variables.items():
            for node in walk(variable.body) if variable.body and self.choices.bare else ():
                last = node.branches[-1] if isinstance(node, Match) else None
                if (
                    isinstance(node, Match)
                    and isinstance(last, Undefined)
                    and last.span
                    and last.span.text != "undefined"
                ):
                    types = [
                        self.choices.column(getattr(each, "name", "")).type
                        if getattr(each, "name", "") in self.choices.bare
                        else each.type
                        for each in node.subjects
                    ]
                    cells = math.prod(each.levels for each in types)
                    if not (cells and len(set(node.patterns[:-1])) >= cells) and any(
                        each is not None for each in node.patterns[-2]
                    ):
                        editor.close_match(name, last.span)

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
        nets = {}
        for learner in self.learners:
            for unknown, value in zip(learner.unknowns.values(), self._natural(learner, rounded), strict=True):
                found.setdefault(self._keys.get(unknown.key, unknown.key), {})[unknown.position] = value
            nets |= {self._keys.get(key, key): net for key, net in learner.networks(learner.point).items()}
        values = {}
        for key, own in found.items():
            shape = self._shapes[key]
            rest = (self.unknowns.get(f"{key}#{at}") for at in range(math.prod(shape)))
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
        if self.dependent:
            pairs = listing((f"`{one}` and `{other}`" for one, other in self.dependent), 6, "; ")
            text = (
                f"The graph takes these roots as independent, but in the data they are not: {pairs}. "
                "Join them by an edge, or use `query --fit`, which takes the roots from the rows."
            )
            found.append(Finding("dependent roots", self.dependent[0][0], text))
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
