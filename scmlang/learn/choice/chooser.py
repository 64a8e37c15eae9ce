"""What kind of column a variable has, and so which mechanisms are candidates."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from scmlang.errors import ScmError, Unanswerable
from scmlang.ir.printer import show_number
from scmlang.ir.types import INT
from scmlang.learn.choice.continuous import choose_continuous, within_support
from scmlang.learn.choice.finite import choose_finite
from scmlang.learn.choice.means import Search, Slot
from scmlang.learn.choice.screens import Screens
from scmlang.learn.choice.trials import Bench, Column, Form, Trial, better
from scmlang.learn.flexible import standardised
from scmlang.learn.least_squares import ExactFit
from scmlang.learn.newton import inverse_root
from scmlang.learn.observations import evenly, zeros
from scmlang.learn.smooth import Impossible

FEW_VALUES = 12
_MOST_ATOMS = 4


def few_values(column: Tensor, rows: float) -> tuple[float, ...]:
    """Those of a column that keeps repeating a few."""
    if len(column[:200].unique()) > FEW_VALUES:
        return ()
    values = column.unique()
    repeats = rows >= 4 * len(values) or (len(values) <= 3 and not values.frac().any())
    return tuple(values.tolist()) if len(values) <= FEW_VALUES and repeats else ()


def choose(bench: Bench, *, gumbel: bool = False) -> Trial:
    try:
        trial = _choose(bench, gumbel)
    except (ExactFit, Impossible):
        trial = None
    if trial is None:
        cause = f": {bench.failure}" if isinstance(bench.failure, Unanswerable) else ""
        raise ScmError(
            f"no mechanism for `{bench.target.name}` could be fitted to its {bench.cases.size:,} rows{cause}. "
            "Give it fewer parents or more rows, or write its mechanism"
        )
    return trial


def _choose(bench: Bench, gumbel: bool) -> Trial | None:
    target, observed = bench.target, bench.observed
    if target.type.kind in ("bool", "label"):
        found = choose_finite(bench, target.values, gumbel)
        return found and found[0]
    if equation := _equation(bench):
        return equation._replace(values=target.values)
    whole = target.type.kind == "int"
    finite = (choose_finite(bench, target.values) or [None])[0] if target.values else None
    gapless = bool(target.values) and target.values[-1] - target.values[0] < len(target.values) + 3
    if finite and not (whole and gapless and len(target.values) > 3):
        return finite
    others = [_counts(bench)] if whole and observed.min() >= 0 else []
    if not (others and others[0] and observed.max() < 10):
        others.insert(int(observed.median() < 100), _with_atoms(bench, whole))
    candidates = [each for each in ([*others, finite] if len(target.values) > 6 else [finite, *others]) if each]
    for other in candidates[1:]:
        candidates[0] = better(candidates[0], other)
    return candidates[0] if candidates else None


def _equation(bench: Bench) -> Trial | None:
    """For a column that is constant, or just a sum of its parents and their products."""
    rows = evenly(bench.cases.size, 400)
    observed = bench.observed[rows]
    if (bench.observed == observed[0]).all():
        return _exact(bench, show_number(float(observed[0])))
    numeric = {each.text: bench.cases.values[each.name][rows] for each in bench.components if not each.type.labels}
    few = list(numeric.items()) if len(numeric) <= 5 else []
    products = {f"{a} * {b}": x * y for (a, x), (b, y) in itertools.combinations_with_replacement(few, 2)}
    ratios = {f"{a} / {b}": x / y for (a, x), (b, y) in itertools.permutations(few, 2) if y.all()}
    for terms in (numeric, numeric | products, numeric | ratios):
        if not terms or len(observed.unique()) < len(terms) + 4:
            continue
        columns, wanted = standardised(torch.stack(list(terms.values()), dim=1)), standardised(observed)
        root = inverse_root(columns.T @ columns)
        slopes = root @ (wanted @ columns @ root)
        if (wanted - columns @ slopes).abs().max() < 1e-7:
            used = [text for text, slope in zip(terms, slopes, strict=True) if slope.abs() > 1e-7]
            left = observed - sum(
                terms[text] * slope * observed.std(correction=0) / terms[text].std(correction=0)
                for text, slope in zip(terms, slopes, strict=True)
                if text in used
            )
            level = ["?"] * bool(left.abs().max() > 1e-7 * observed.abs().max())
            return _exact(bench, " + ".join([*level, *(f"? * {text}" for text in used)]))
    return None


def _exact(bench: Bench, text: str) -> Trial | None:
    """With the shortest numbers that give the column."""
    name, cases = bench.target.name, bench.cases
    learner, _ = bench.learner(Form(f"= {text}", ""))
    if learner.unknowns:
        learner.start({name: cases})
    values = learner.natural(learner.point).tolist()
    for digits in (6, 10, 17):
        filled = (
            text.replace("{", "{{").replace("}", "}}").replace("? *", "{} *").replace("? +", "{} +", text[0] == "?")
        )
        filled = filled.format(*(show_number(float(f"{value:.{digits}g}")) for value in values))
        filled = f" {filled}".replace(" + -", " - ").replace(" 1 * ", " ").replace(" -1 * ", " -")
        form = Form(f"={filled}", "an exact equation" if values else "constant")
        fixed, _ = bench.learner(form)
        errors = fixed.forward(name, cases.values, zeros(cases.size)) - bench.observed
        if (errors.abs() <= 1e-7 * bench.observed.abs().clamp(min=float(bench.observed.std(correction=0)) / 100)).all():
            return Trial(form, fixed, zeros(cases.size), 0)
    return None


def _counts(bench: Bench) -> Trial | None:
    def form(slot: Slot, spread: bool) -> Form:
        text = f"NegativeBinomial(mean={slot.positive}, dispersion=?)" if spread else f"Poisson({slot.positive})"
        return Form(f"~ {text}", ", ".join(filter(None, ["negative binomial" if spread else "Poisson", slot.about])))

    screens = Screens(bench)
    poisson, wider = (Search(bench, screens, lambda slot, own=own: form(slot, own)) for own in (False, True))  # type: ignore[misc]
    found, search = poisson.straight(), poisson
    if found is None:
        return None
    if (other := wider.straight()) and better(found.trial, other.trial) is other.trial:
        found, search = other, wider
    found = search.with_networks(search.with_terms(found), eager=bool(bench.observed.median() < 100))
    best = found.trial
    if search is wider and found is not other:
        best = better(bench.trial(form(found.slot, False), best) or best, best)
    name, values = bench.target.name, bench.cases.values
    expected = float(best.learner.log_likelihood(name, {**values, name: 0 * bench.observed}).exp().sum())
    if not bench.plain and (search is wider or (bench.observed == 0).sum() > expected + 2 * expected**0.5 + 3):
        for spread in (False, True) if (bench.observed == 0).sum() > 5 else ():
            text, about = form(found.slot, spread)
            best = better(
                best, bench.trial(Form(f"~ Mixture(?, [{text[2:]}, 0])", f"zero-inflated {about}"), found.trial)
            )
    return best


def _atoms(observed: Tensor) -> list[float]:
    """Values that are far more common than their neighbours, which rounding would not explain."""
    values, counts = observed.unique(return_counts=True)
    found = []
    for at in counts.argsort(descending=True)[:_MOST_ATOMS].tolist():
        around = torch.cat([counts[max(at - 10, 0) : at], counts[at + 1 : at + 11]]).double()
        if counts[at] >= max(0.02 * len(observed), 5) and counts[at] >= 8 * around.quantile(0.9):
            found.append(float(values[at]))
    return sorted(found)


def _with_atoms(bench: Bench, whole: bool) -> Trial | None:
    if (atoms := _atoms(bench.observed)) and (trial := _mixed_with(bench, atoms, whole)):
        return trial
    trial = choose_continuous(bench)
    return trial and within_support(trial, bench, whole=whole)


def _mixed_with(bench: Bench, atoms: list[float], whole: bool) -> Trial | None:
    """One mechanism for which point mass a unit has, if any, and one for the other units."""
    observed = bench.observed
    codes = sum((observed == atom).double() * (at + 1) for at, atom in enumerate(atoms)) + zeros(1)
    rest = bench.of(bench.target, observed, (codes == 0).nonzero()[:, 0])
    if rest.cases.size < 4:
        return None
    varying = [each for each in rest.parents if each.type.shape or len(rest.cases.values[each.name].unique()) > 1]
    rest.parents = varying if rest.cases.size > 5 * len(varying) else []
    classes = tuple(map(float, range(len(atoms) + 1)))
    density = choose_continuous(rest, alone=False)
    gate = choose_finite(bench.of(Column(bench.target.name, INT, classes), codes), classes)
    if not (density and gate):
        return None
    density = within_support(density, rest, atoms=atoms)
    text, about = density.written or density.form
    slot, points = gate[1], ", ".join(map(show_number, atoms))
    weights = bench.by_cell("?") if slot is None else f"softmax([0, {', '.join([slot.text] * len(atoms))}])"
    form = Form(f"~ Mixture({weights}, [{text[2:]}, {points}])", f"a point mass at {points}; otherwise {about}")
    trial = bench.trial(form, start=[gate[0], density])
    if trial is None or not whole:
        return trial
    logs = torch.where(codes > 0, gate[0].logs, trial.logs)
    return trial._replace(written=form.rounded, logs=logs)
