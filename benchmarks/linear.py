"""One random linear Gaussian model, as each tool spells it."""

from __future__ import annotations

import networkx as nx
import numpy as np
import pandas as pd
import pyro
import torch
from dowhy import gcm
from pgmpy.factors.continuous import LinearGaussianCPD
from pgmpy.models import LinearGaussianBayesianNetwork
from scipy import stats

import scmlang


class Linear:
    def __init__(self, size: int = 50, seed: int = 0, shape: str = "random") -> None:
        random = np.random.default_rng(seed)
        parents = {
            "random": lambda at: random.choice(at, min(at, 3), False),
            "chain": lambda at: range(at)[-1:],
            "two layers": lambda at: range(size // 2 * (at >= size // 2)),
        }[shape]
        self.weights = {
            f"x{at}": {f"x{parent}": float(random.uniform(-0.8, 0.8)) for parent in parents(at)} for at in range(size)
        }
        self.graph = nx.DiGraph([(parent, child) for child, own in self.weights.items() for parent in own])

    def scmlang(self) -> scmlang.ProbabilisticModel:
        means = {name: "".join(f" + {w} * {parent}" for parent, w in own.items()) for name, own in self.weights.items()}
        return scmlang.loads("\n".join(f"{name} ~ Normal(0.5{mean}, 1)" for name, mean in means.items()))

    def with_blanks(self) -> scmlang.ProbabilisticModel:
        means = {name: f"linear({', '.join(own)})" if own else "?" for name, own in self.weights.items()}
        return scmlang.loads("\n".join(f"{name} ~ Normal({mean}, ?)" for name, mean in means.items()))

    def pgmpy(self) -> LinearGaussianBayesianNetwork:
        network = LinearGaussianBayesianNetwork(list(self.graph.edges))
        network.add_cpds(
            *(LinearGaussianCPD(name, [0.5, *own.values()], 1, list(own)) for name, own in self.weights.items())
        )
        return network

    def pyro(self, rows: int, dtype: torch.dtype = torch.float64) -> dict[str, torch.Tensor]:
        values: dict[str, torch.Tensor] = {}
        with pyro.plate("rows", rows):
            for name, own in self.weights.items():
                mean = sum((w * values[parent] for parent, w in own.items()), torch.tensor(0.5, dtype=dtype))
                values[name] = pyro.sample(name, pyro.distributions.Normal(mean, 1.0))
        return values

    def dowhy(self, data: pd.DataFrame) -> gcm.InvertibleStructuralCausalModel:
        model = gcm.InvertibleStructuralCausalModel(self.graph)
        for name, own in self.weights.items():
            noise = gcm.ScipyDistribution(stats.norm)
            model.set_causal_mechanism(
                name, gcm.AdditiveNoiseModel(gcm.ml.create_linear_regressor(), noise) if own else noise
            )
        gcm.fit(model, data)
        return model
