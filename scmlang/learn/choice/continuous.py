"""Mechanisms for a variable with a density: its mean, then its spread, then the shape of its noise."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from scmlang.ir.printer import show_number
from scmlang.learn.choice.means import CONSTANT, Found, Search, Slot, linear
from scmlang.learn.choice.noise import best_shape, normal_mixture
from scmlang.learn.choice.screens import Screens, is_normal
from scmlang.learn.choice.trials import Bench, Form, Trial, better, gain
from scmlang.learn.observations import reals

_FAMILIES = {
    "Normal": ("Normal({mean}, {scale})", "normal noise"),
    "LogNormal": ("LogNormal({mean}, {scale})", "log-normal noise"),
    "Gamma": ("Gamma(?, scale=exp({mean}))", "gamma noise"),
}
_BEHIND = {"Normal": 0.5, "LogNormal": 0.06}
"""How much log likelihood a row a family may start behind, and still be searched."""
_MOST_COMPONENTS = 4


class Shape(NamedTuple):
    family: tuple[str, str]
    """Its text, and what it is."""
    mean: Slot
    scale: Slot = CONSTANT

    @property
    def form(self) -> Form:
        text, noise = self.family
        scale = "?" if self.scale is CONSTANT else f"exp({self.scale.text})"
        about = f"{self.mean.about}, {noise}" if self.mean.about else noise.removesuffix(" noise")
        spread = "" if self.scale is CONSTANT else " that depends on the parents"
        return Form("~ " + text.format(mean=self.mean.text, scale=scale), about + spread)


def ranks(trial: Trial, bench: Bench, values: Tensor | None = None) -> Tensor | None:
    """The normal scores of the cases, or those that they would have with these values."""
    name, cases, learner = bench.target.name, bench.cases, trial.smooth
    predictors = learner.predictors(name, cases.values, cases.size)
    own = cases.values if values is None else {**cases.values, name: values}
    return learner.likelihoods[name].score(own, predictors)


def _looks_right(trial: Trial, bench: Bench, level: float = 0.01) -> bool:
    scores = ranks(trial, bench)
    return scores is None or is_normal(scores.clamp(-30, 30), level)


def choose_continuous(bench: Bench, *, alone: bool = True) -> Trial | None:
    """Unless it is to stand `alone`, it is one family, which a Mixture can hold."""
    screens = Screens(bench)

    def search(family: str) -> Search:
        return Search(bench, screens, lambda slot: Shape(_FAMILIES[family], slot).form)

    starts = {}
    for family in ["Normal", "LogNormal"][: 1 + bool(bench.observed.min() > 0)]:
        if first := search(family).straight():
            starts[family] = search(family).with_terms(first)
    if not starts:
        return None
    leader = max(starts.values(), key=lambda each: float(each.trial.logs.sum())).trial
    means = {
        family: search(family).with_networks(start)
        for family, start in starts.items()
        if gain(start.trial, leader)[0] > -_BEHIND[family] * bench.cases.size
    }
    best, *others = (each.trial for each in means.values())
    best = better(best, next(iter(others), None))
    if not bench.plain:
        family = next(name for name, each in means.items() if each.trial is best)
        best = _with_noise(bench, screens, family, means[family])
        if family != "Normal" and "Normal" in means and not _looks_right(best, bench, 0.05):
            best = better(best, _with_noise(bench, screens, "Normal", means["Normal"]), 0)
        is_plain = best is means[family].trial and _looks_right(best, bench)
        for form in () if is_plain else _bounded_forms(bench):
            best = better(best, bench.trial(form), 0)
        if alone and not is_plain and not _looks_right(best, bench, 1e-3):
            best = _with_components(bench, best, starts.get("Normal"))
    return best


def _with_noise(bench: Bench, screens: Screens, family: str, found: Found) -> Trial:
    best, shape = found.trial, Shape(_FAMILIES[family], found.slot)
    # The second predictor is the spread.
    if bench.parents and screens.surprise(best, [1], [screens.inputs, *screens.wiggles[:1]]) < 0.005:
        search = Search(bench, screens, lambda slot: shape._replace(scale=slot).form, [1], found.trial)
        if spread := search.straight():
            spread = search.with_networks(search.with_terms(spread), eager=False)
            if better(best, spread.trial) is not best:
                best, shape = spread.trial, shape._replace(scale=spread.slot)
    scores = ranks(best, bench)
    if scores is None or _looks_right(best, bench):
        return best
    if family == "LogNormal":
        return better(best, bench.trial(Shape(_FAMILIES["Gamma"], shape.mean).form, found.trial))
    return better(best, bench.trial(shape._replace(family=best_shape(scores)[1:]).form, best))


def _bounded_forms(bench: Bench) -> Iterator[Form]:
    low, high = bench.observed.aminmax()
    if not bench.parents:
        thirds = bench.observed.quantile(reals([0.1, 0.5, 0.9]))
        if ((thirds - low) / (high - low) - reals([0.1, 0.5, 0.9])).abs().max() < 0.15:
            # The ends that fit best would rule out new rows.
            room = 12 * float(high - low) / bench.cases.size
            unit = 10 ** math.floor(math.log10(room))
            start, end = math.floor((low - room) / unit) * unit, math.ceil((high + room) / unit) * unit
            ends = max(start, 0) if low >= 0 else start, min(end, 1) if low >= 0 and high <= 1 else end
            yield Form("~ Uniform({:.12g}, {:.12g})".format(*ends), "uniform")
    if low > 0 and high < 1:
        shape = f"exp({linear(bench.terms).text})" if bench.parents else "?"
        yield Form(f"~ Beta({shape}, {shape})", "linear, beta" if bench.parents else "beta")
    if low > 0 and not bench.parents:
        yield Form("~ Gamma(?, scale=?)", "gamma")


def _with_components(bench: Bench, best: Trial, line: Found | None) -> Trial:
    """Noise with several humps, about a straight line or a table's means."""
    if line is None or (bench.parents and best.smooth.bases) or bench.cases.size < 60:
        return best
    name, learner = bench.target.name, line.trial.smooth
    values = learner.natural(learner.point).tolist()
    mean = learner.predictors(name, bench.cases.values, bench.cases.size)[0] if bench.parents else 0
    residuals, earlier = bench.observed - mean, None
    for count in range(2, _MOST_COMPONENTS + 1):
        weights, means, sds, logs = normal_mixture(residuals, count)
        total = float(logs.sum()) - 3 * count
        if earlier is not None and total < earlier + 3:
            break
        earlier = total
        if total - len(values) < float(best.logs.nansum()) + 3:
            continue
        components = ["Normal(?, ?)"] * count
        start = [*weights, *(each for pair in zip(means, sds, strict=True) for each in pair)]
        text = "~ Mixture(?, [{}])"
        if bench.parents:
            # The first hump's place is the line's.
            components[0], text = "Normal(0, ?)", f"= {line.slot.text} + " + text[2:]
            shifted = [
                each + means[0] * (not at or line.slot.about == "by table") for at, each in enumerate(values[:-1])
            ]
            rest = (each for pair in zip(means[1:], sds[1:], strict=True) for each in (pair[0] - means[0], pair[1]))
            start = [*shifted, *weights, sds[0], *rest]
        about = f"{line.slot.about}, noise with {count} humps" if bench.parents else f"mixture of {count} normals"
        best = better(best, bench.trial(Form(text.replace("[{}]", f"[{', '.join(components)}]"), about), start=start))
    return best


def within_support(trial: Trial, bench: Bench, *, whole: bool = False, atoms: Sequence[float] = ()) -> Trial:
    """Kept to a sign, to 0 to 1, or within its point masses, if every row is; and rounded if the values are whole."""
    observed, text = bench.observed, trial.form.text
    low, high = map(float, observed.aminmax())
    ends = {"low": -0.5 if whole else 0.0} if low >= 0 else {"high": 0.5 if whole else 0.0} if high <= 0 else {}
    ends |= {"high": 1.0} if low >= 0 and high <= 1 and not whole else {}
    ends |= {"low": atoms[0]} if atoms and atoms[0] < low else {}
    ends |= {"high": atoms[-1]} if atoms and atoms[-1] > high else {}
    bounds, leak = [], 0.0
    for side, end in ends.items():
        scores = ranks(trial, bench, torch.full_like(observed, end))
        chances = reals(0) if scores is None else torch.special.ndtr(scores if side == "low" else -scores)
        is_close = abs(float(observed.mean()) - end) < 5 * float(observed.std(correction=0))
        if chances.mean() > 1e-7 or (is_close and chances.max() > 1e-13):
            bounds.append(f"{side}={show_number(end)}")
            leak += float(chances.mean())
    if bounds and text.startswith("~"):
        text = f"~ Truncated({text[2:]}, {', '.join(bounds)})"
    elif bounds:
        text = (
            f"= clip({text[2:]}, {show_number(ends.get('low', -math.inf))}, {show_number(ends.get('high', math.inf))})"
        )
        leak = 0.0
    about = trial.form.about + ", truncated" * bool(bounds)
    if leak > 1e-3:
        trial = bench.trial(Form(text, about), start=[trial]) or trial
    if not whole:
        return trial._replace(written=Form(text, about))
    rounded = Form(f"= round({text[2:]})", about + ", rounded")
    # Where the noise spans only a few whole numbers, a density is a poor stand-in for their probabilities.
    exact = bench.trial(rounded, start=[trial]) if trial.logs.nanmedian() > -2 else None
    return exact or trial._replace(written=rounded, logs=trial.logs.clamp(max=0))
