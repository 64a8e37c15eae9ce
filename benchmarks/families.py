"""Each family alone, with constant arguments and with one that follows a parent."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

import pyro
import pyro.distributions as dist
import torch
from harness import Row, best_time
from sampling import ROWS, real
from torch import Tensor

import scmlang

ONE = real(1)


def _sides(first: Tensor, second: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(first, second), -1)


def _truncated(mean: Tensor) -> dist.Distribution:
    """Pyro has none, so this is the inverse of the CDF."""
    low = torch.special.ndtr(-mean)
    return dist.Delta(mean + torch.special.ndtri(low + (1 - low) * torch.rand(ROWS, dtype=torch.float64)))


FAMILIES: dict[str, Callable[[Tensor], dist.Distribution]] = {
    "Normal({}, 1)": lambda a: dist.Normal(a, ONE),
    "LogNormal({}, 1)": lambda a: dist.LogNormal(a, ONE),
    "HalfNormal({})": dist.HalfNormal,
    "Uniform(0, {})": lambda a: dist.Uniform(0 * ONE, a),
    "Laplace({}, 1)": lambda a: dist.Laplace(a, ONE),
    "Logistic({}, 1)": lambda a: dist.Logistic(a, ONE),
    "Cauchy({}, 1)": lambda a: dist.Cauchy(a, ONE),
    "Gumbel({}, 1)": lambda a: dist.Gumbel(a, ONE),
    "StudentT({}, 0, 1)": dist.StudentT,
    "Exponential(rate={})": dist.Exponential,
    "Gamma({}, rate=1)": lambda a: dist.Gamma(a, ONE),
    "Weibull(shape={}, scale=1)": lambda a: dist.Weibull(ONE, a),
    "Beta({}, 3)": lambda a: dist.Beta(a, 3 * ONE),
    "Chi2({})": dist.Chi2,
    "Bernoulli(logit={})": lambda a: dist.Bernoulli(logits=a),
    "RelaxedBernoulli(logit={}, temperature=1)": lambda a: dist.RelaxedBernoulli(ONE, logits=a),
    "Categorical(logits=[1, {}])": lambda a: dist.Categorical(logits=_sides(ONE, a)),
    "Binomial(20, logit={})": lambda a: dist.Binomial(20, logits=a),
    "Poisson({})": dist.Poisson,
    "NegativeBinomial(mean={}, dispersion=1)": lambda a: dist.GammaPoisson(ONE, 1 / a),
    "Mixture([0.5, 0.5], [Normal(0, 1), Normal({}, 1)])": lambda a: dist.MixtureSameFamily(
        dist.Categorical(_sides(ONE, ONE)), dist.Normal(_sides(0 * ONE, a), ONE)
    ),
    "Truncated(Normal({}, 1), low=0)": _truncated,
}


def families(networks: Path | None) -> Iterator[Row]:
    for text, family in FAMILIES.items():
        for argument in ("2", "x"):

            def peer(argument: str = argument, family: Callable[[Tensor], dist.Distribution] = family) -> object:
                with pyro.plate("rows", ROWS):
                    given = pyro.sample("x", dist.Uniform(ONE, 3 * ONE)) if argument == "x" else 2 * ONE
                    return pyro.sample("y", family(given))

            model = scmlang.loads("x ~ Uniform(1, 3)\n" * (argument == "x") + f"y ~ {text.format(argument)}")
            ours = best_time(lambda model=model: model.sample(ROWS))
            yield Row(f"`{text.format(argument)}`", ours, {"Pyro": best_time(peer)})


BENCHMARKS = (families,)
