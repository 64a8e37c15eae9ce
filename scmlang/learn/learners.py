"""Which learner suits which mechanisms, and what it means when one fails."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from scmlang.errors import EvidenceError, ModelError, RangeError, Unanswerable
from scmlang.ir.printer import show_name, show_value
from scmlang.ir.program import Variable
from scmlang.learn.features import Learnt, learn_features
from scmlang.learn.learner import AllCases, Learner
from scmlang.learn.least_squares import LeastSquares, has_closed_form
from scmlang.learn.likelihood import Likelihood
from scmlang.learn.smooth import Impossible, Smooth
from scmlang.learn.structure import joined
from scmlang.learn.table import NotATable, Table
from scmlang.learn.training import Training
from scmlang.learn.unknowns import Unknown


def learner_for(variables: Sequence[Variable], unknowns: Mapping[str, Unknown]) -> Learner:
    if len(variables) == 1:
        with suppress(NotATable):
            return Table(variables[0], unknowns)
    likelihoods = [Likelihood(each) for each in variables]
    learner = Smooth(likelihoods, unknowns)
    return LeastSquares(likelihoods, unknowns) if has_closed_form(learner) else learner


def learners_for(variables: Sequence[Variable], unknowns: Mapping[str, Unknown]) -> list[Learner]:
    """Mechanisms that share an unknown share a learner."""
    by_name = {each.name: each for each in variables}
    links = {
        each.name: [key for node in each.learned for key in (node.key, *_rivals(node.key, unknowns))]
        for each in variables
    }
    return [learner_for([by_name[name] for name in group], unknowns) for group in joined(links)]


def _rivals(key: str, unknowns: Mapping[str, Unknown]) -> tuple[str, ...]:
    return unknowns[key].shares[:1] if key in unknowns else ()


def learn(learner: Learner, cases: AllCases, training: Training, seed: int) -> Learnt:
    """From nothing, networks included."""
    for name, variable in learner.variables.items():
        if not cases[name].size and (learner.unknowns or variable.learned):
            message = f"`{variable.title}` has no rows to learn from"
            raise ModelError.at(variable.span, message, "each row lacks it, or has it set by an intervention")
    learner.start(cases)
    return learn_features(learner, cases, training, seed) if isinstance(learner, Smooth) else Learnt([])


def require_converged(learner: Learner) -> None:
    if isinstance(learner, Smooth) and learner.outcome and not learner.outcome.converged:
        raise Unanswerable(
            f"the fit of {learner.title} did not converge. Its likelihood may have no highest point: "
            "simplify the mechanism, or give its params values to start from"
        )


@contextmanager
def naming_rows(label: Callable[[int], str]) -> Iterator[None]:
    """An impossible case becomes an error about its row."""
    try:
        yield
    except Impossible as error:
        likelihood, cases, at = error.part.likelihood, error.part.cases, error.position
        one = {name: column[at : at + 1] for name, column in cases.values.items()}
        where, variable = label(cases.row(at)), likelihood.variable
        try:
            likelihood.raise_fault(one, [each.detach().expand(cases.size)[at : at + 1] for each in error.predictors])
        except RangeError as fault:
            raise RangeError(f"{fault}\n  at {where}") from None
        value = f"{show_name(variable.title)} = {show_value(float(one[variable.name]), variable.type)}"
        raise EvidenceError(f"{where}: the mechanism of `{variable.title}` cannot give {value}") from None
