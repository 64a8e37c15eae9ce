"""Fitting, choosing mechanisms, and learning tables."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pyagrum
from dowhy import gcm
from harness import Row, best_time, compare
from linear import Linear
from pgmpy.readwrite import BIFReader
from sampling import unpacked

import scmlang

SHAPES = ["tanh(1.5 * {})", "sin(1.5 * {})", "abs({})", "softplus({})", "{}", "exp(-{}^2)"]
NOISES = ["Normal(0, 0.5)", "Laplace(0, 0.4)", "Uniform(-0.8, 0.8)", "Normal(0, 0.5)", "Gamma(3, scale=0.3)"]


def linear_fit(networks: Path | None) -> Iterator[Row]:
    linear = Linear()
    model = linear.with_blanks()
    for rows in (1_000_000, 1000):
        data = linear.scmlang().sample(rows, seed=0)
        peers = {"DoWhy": lambda data=data: linear.dowhy(data), "pgmpy": lambda data=data: linear.pgmpy().fit(data)}
        yield compare(f"Fitting 50 linear mechanisms to {rows:,} rows", lambda data=data: model.fit(data), peers)


def nonlinear(graph: nx.DiGraph, seed: int = 0) -> scmlang.ProbabilisticModel:
    random, lines = np.random.default_rng(seed), []
    for name in graph:
        parents = list(graph.predecessors(name))
        terms = [
            f"{random.choice([-1, 1]) * random.uniform(0.5, 1.2):.2f} * {random.choice(SHAPES).format(each)}"
            for each in parents
        ]
        if len(parents) > 1 and random.random() < 0.4:
            terms.append(f"tanh({parents[0]} * {parents[1]})")
        lines.append(f"{name} = " + " + ".join([*terms, random.choice(NOISES) if parents else "Normal(0, 1)"]))
    return scmlang.loads("\n".join(lines))


def crps(graph: nx.DiGraph, new: pd.DataFrame, draw: Callable[[str, pd.DataFrame], np.ndarray]) -> float:
    """The mean over the variables with parents, each in units of its own spread, from 40 draws a row."""
    many, found = new.loc[new.index.repeat(40)], []
    for name in (each for each in graph if graph.in_degree(each)):
        draws = np.sort(draw(name, many[sorted(graph.predecessors(name))]).reshape(len(new), 40))
        spread = draws @ (2 * np.arange(40) - 39) / (40 * 39)
        found.append((np.abs(draws - new[[name]].to_numpy()).mean(1) - spread).mean() / new[name].std())
    return float(np.mean(found))


def choice(networks: Path | None) -> Iterator[Row]:
    linear = Linear()
    graph = linear.graph
    bare = scmlang.loads(
        "\n".join(name + re.sub(r"\(\)", "", f"({', '.join(graph.predecessors(name))})") for name in graph)
    )
    for kind, truth in {"linear": linear.scmlang(), "nonlinear": nonlinear(graph)}.items():
        data, new, theirs, ours = (
            truth.sample(5000, seed=0),
            truth.sample(1000, seed=1),
            gcm.StructuralCausalModel(graph.copy()),
            [],
        )
        our_time = best_time(lambda data=data, ours=ours: ours.append(bare.fit(data)))
        their_time = best_time(lambda data=data, theirs=theirs: gcm.auto.assign_causal_mechanisms(theirs, data))
        gcm.fit(theirs, data)

        def own_draws(model: scmlang.ProbabilisticModel) -> Callable[[str, pd.DataFrame], np.ndarray]:
            return lambda name, parents: model.cpds[name](dict(parents.items()), seed=0).detach().numpy()

        scores = [
            crps(graph, new, draw)
            for draw in (
                own_draws(ours[0]),
                lambda name, parents, theirs=theirs: theirs.causal_mechanism(name).draw_samples(parents.to_numpy()),
                own_draws(truth),
            )
        ]
        work = "Choosing and fitting 50 {} mechanisms, 5,000 rows (CRPS {:.4f}; DoWhy's {:.4f}; the truth's {:.4f})"
        yield Row(work.format(kind, *scores), our_time, {"DoWhy, choosing alone": their_time})


def tables(networks: Path | None) -> Iterator[Row]:
    if networks is None:
        return
    with tempfile.TemporaryDirectory() as folder:
        path = unpacked(networks, "alarm", folder)
        model, template, theirs = scmlang.load(path), pyagrum.loadBN(path), BIFReader(path).get_model()
    data = model.sample(1_000_000, seed=0)

    def agrum(frame: pd.DataFrame, em: bool) -> pyagrum.BayesNet:
        learner = pyagrum.BNLearner(frame, template, ["?"])
        learner.useSmoothingPrior(1e-3)
        if em:
            learner.useEM(1e-4)
        return learner.learnParameters(template.dag())

    peers = {"pgmpy": lambda: theirs.copy().fit(data), "pyAgrum": lambda: agrum(data, False)}
    yield compare("alarm's tables from 1,000,000 rows", lambda: model.fit(data), peers)
    gappy = data[:10_000].mask(np.random.default_rng(0).random((10_000, data.shape[1])) < 0.2)
    marked = gappy.astype(object).fillna("?")
    yield compare(
        "alarm's tables from 10,000 rows, 20% of cells missing",
        lambda: model.fit(gappy),
        {"pyAgrum": lambda: agrum(marked, True)},
    )


BENCHMARKS = (linear_fit, choice, tables)
