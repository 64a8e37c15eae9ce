"""Models with known truth for the deep mechanisms, and scmlang's errors on them. It needs no peer."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

import scmlang

NOT_ADDITIVE = """
x1 ~ Normal(0, 1)
x2 ~ Normal(sin(x1), 0.2 + sigmoid(2 * x1))
x3 ~ LogNormal(0.5 * tanh(x2) - 0.3 * x1, 0.1 + 0.4 * sigmoid(x2))
"""
JAVALOY = {
    "triangle": "x1 = Normal(0, 1)\nx2 = 2 * x1^2 + Normal(0, 1)\nx3 = 20 * sigmoid(x2^2 - x1) + Normal(0, 1)",
    "simpson": """
        x1 = Normal(0, 1)
        x2 = softplus(1 - x1) + sqrt(0.15) * Normal(0, 1)
        x3 = tanh(2 * x2) + 1.5 * x1 - 1 + tanh(Normal(0, 1))
        x4 = (x3 - 4) / 5 + 3 + Normal(0, 1) / sqrt(10)
    """,
    "symprod": """
        x1 = Normal(0, 1)
        x2 = 2 * tanh(2 * x1) + Normal(0, 1) / sqrt(10)
        x3 = x1 * x2 / 2 + Normal(0, 1) / sqrt(2)
        x4 = tanh(1.5 * x1) + sqrt(0.3) * Normal(0, 1)
    """,
}
COVARIATES = [f"x[{at}]" for at in range(25)]
Counterfactual = Callable[[pd.DataFrame, str, float], pd.DataFrame]


def with_flows(truth: scmlang.ProbabilisticModel) -> scmlang.ProbabilisticModel:
    graph = truth.graph
    return scmlang.loads("\n".join(f"{name} ~ Flow({', '.join(graph.predecessors(name))})" for name in graph))


def of_model(model: scmlang.ProbabilisticModel) -> Counterfactual:
    return lambda rows, name, value: model.counterfactual(rows, do={name: value})


def counterfactual_error(truth: scmlang.ProbabilisticModel, counterfactual: Counterfactual) -> float:
    """The root mean square distance of 1,000 new rows from their counterfactuals, each cause at its quartiles."""
    rows, errors = truth.sample(1000, seed=1), []
    for name in (each for each in truth.graph if truth.graph.out_degree(each)):
        for value in rows[name].quantile([0.25, 0.5, 0.75]):
            misses = counterfactual(rows, name, value)[rows.columns] - truth.counterfactual(rows, do={name: value})
            errors.append(np.sqrt(np.square(misses).sum(axis=1).mean()))
    return float(np.mean(errors))


def pehe(mechanism: str, rows: pd.DataFrame, new: pd.DataFrame, effects: np.ndarray) -> tuple[float, float]:
    """The root PEHE on the new rows, from their covariates alone; and the seconds that the fit took."""
    start = time.perf_counter()
    fitted = scmlang.loads(f"x: real[25]\nt(x)\ny{mechanism}").fit(rows[["t", "y", *COVARIATES]])
    seconds = time.perf_counter() - start
    found = fitted.query("E(y{t = 1} - y{t = 0})", new[COVARIATES], per_unit=True, n=1000).units.iloc[:, 0]
    return float(np.sqrt(np.mean(np.square(found - effects)))), seconds


def ihdp(folder: Path, mechanism: str) -> np.ndarray:
    found = []
    for path in sorted(folder.glob("ihdp_npci_[1-5].csv")):
        rows = pd.read_csv(path, names=["t", "y", "other", "mu0", "mu1", *COVARIATES])
        new = rows[rows.index % 10 == 0]
        found.append(pehe(mechanism, rows.drop(new.index), new, new.mu1 - new.mu0))
    return np.array(found)


def synthetic(mechanism: str) -> np.ndarray:
    found = []
    for seed in range(5):
        random = np.random.default_rng(seed)
        x = random.normal(size=(4250, 25))
        effects, t = 0.5 + 0.2 * np.tanh(x[:, 4]), random.logistic(size=4250) < 0.2 * x[:, 0] - 0.1 * x[:, 1]
        y = x[:, :3] @ [0.3, -0.2, 0.15] + 0.1 * x[:, 6] ** 2 + t * effects + random.normal(size=4250)
        rows = pd.DataFrame(x, columns=COVARIATES).assign(t=t, y=y)
        found.append(pehe(mechanism, rows[:3500], rows[3500:], effects[3500:]))
    return np.array(found)
