"""Each distribution once: its density or mass, its tails and its quantile."""

from scmlang.families.closed_form import (
    Cauchy,
    Exponential,
    Gumbel,
    HalfNormal,
    Laplace,
    Logistic,
    LogNormal,
    Normal,
    RelaxedBernoulli,
    Uniform,
    Weibull,
)
from scmlang.families.composite import Mixture, Point, Truncated, Window
from scmlang.families.counts import Binomial, NegativeBinomial, Poisson
from scmlang.families.family import Family
from scmlang.families.finite import Bernoulli, Categorical
from scmlang.families.flow import Flow
from scmlang.families.shaped import Beta, Chi2, Gamma, SinhArcsinh, StudentT

_CLOSED_FORM = (Cauchy, Exponential, Gumbel, HalfNormal, Laplace, Logistic, LogNormal, Normal, RelaxedBernoulli)
_CONTINUOUS = (*_CLOSED_FORM, Uniform, Weibull, Beta, Chi2, Gamma, SinhArcsinh, StudentT)
_DISCRETE = (Bernoulli, Categorical, Binomial, NegativeBinomial, Poisson)

FAMILIES: dict[str, type[Family]] = {
    family.__name__: family for family in (*_CONTINUOUS, *_DISCRETE, Flow, Mixture, Point, Truncated, Window)
}
"""Each takes its arguments by the names in `ir.signatures`."""
