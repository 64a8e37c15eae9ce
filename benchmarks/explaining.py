"""Print each kind of explanation's time and error beside DoWhy's, and how often each finds a planted fault."""

from __future__ import annotations

import argparse
import logging
import time
import warnings
from collections.abc import Callable, Mapping

import networkx as nx
import numpy as np
import pandas as pd
from dowhy import gcm

import scmlang

SLOPES = {"a": {}, "b": {}, "c": {"a": 1.0, "b": -0.5}, "d": {"c": 0.8}, "y": {"b": 1.0, "c": 0.5, "d": 1.0}}
EFFECTS = {"a": 1.3, "b": 0.35, "c": 1.3, "d": 1.0, "y": 1.0}
"""Of each noise on y."""


def dowhy_model(graph: nx.DiGraph, rows: pd.DataFrame) -> gcm.InvertibleStructuralCausalModel:
    model = gcm.InvertibleStructuralCausalModel(nx.DiGraph(graph))
    gcm.auto.assign_causal_mechanisms(model, rows)
    gcm.fit(model, rows)
    return model


def own_model(graph: nx.DiGraph, rows: pd.DataFrame) -> scmlang.ProbabilisticModel:
    return scmlang.loads("\n".join(f"{name}({', '.join(graph.predecessors(name))})" for name in graph)).fit(rows)


def compare(work: str, truths: tuple[Mapping[str, float], ...], *calls: Callable[[], Mapping[str, float]]) -> None:
    """The error is the sum of the absolute errors, over that of the truth."""
    cells, times = [], []
    for truth, call in zip(truths, calls, strict=True):
        start = time.perf_counter()
        found = call()
        times.append(time.perf_counter() - start)
        error = sum(abs(found.get(name, 0) - own) for name, own in truth.items()) / sum(map(abs, truth.values()))
        cells.append(f"{times[-1]:.3f} s, {error:.1%}")
    print(f"| {work} | {' | '.join(cells)} | {times[1] / times[0]:.0f}x |", flush=True)


def kinds() -> None:
    means = {name: " + ".join(f"{slope} * {each}" for each, slope in own.items()) or 0 for name, own in SLOPES.items()}
    truth = scmlang.loads("\n".join(f"{name} ~ Normal({mean}, 1)" for name, mean in means.items()))
    old, new = truth.sample(5000, seed=0), truth.do("c += 1").sample(5000, seed=1)
    odd = truth.do("d += 6").sample(3, seed=2)
    ours, theirs = own_model(truth.graph, old), dowhy_model(truth.graph, old)
    for data, baseline in ((None, None), (odd, None), (new, old)):
        ours.explain("y", data, baseline=baseline)
    arrows = {name: slope**2 * truth.query(f"Var({name})").value for name, slope in SLOPES["y"].items()}
    print("| Work | scmlang: time, error | DoWhy: time, error | DoWhy / scmlang |\n|---|---|---|---|")
    compare(
        "Arrow strengths",
        (arrows, arrows),
        lambda: ours.arrow_strengths("y").strength,
        lambda: {parent: own for (parent, _), own in gcm.arrow_strength(theirs, "y").items()},
    )
    shares = {name: effect**2 for name, effect in EFFECTS.items()}
    compare(
        "Shares of the variance",
        (shares, shares),
        lambda: ours.explain("y").table.contribution,
        lambda: gcm.intrinsic_causal_influence(theirs, "y"),
    )

    def blamed() -> dict[str, float]:
        return {name: own.mean() for name, own in gcm.attribute_anomalies(theirs, "y", odd).items()}

    compare(
        "3 rows' outliers",
        (ours.explain("y", odd, seed=1).table.contribution.to_dict(), blamed()),
        lambda: ours.explain("y", odd).table.contribution,
        blamed,
    )
    moved = {name: truth.do(f"{name} += 1").sample(5000, seed=10 + at) for at, name in enumerate(EFFECTS)}
    change = {f"{name} {each}": EFFECTS[name] * (each == name) for name in moved for each in EFFECTS}

    def of_each(parts: Callable[[pd.DataFrame], Mapping[str, float]]) -> dict[str, float]:
        return {f"{name} {each}": part for name, rows in moved.items() for each, part in parts(rows).items()}

    def difference(first: np.ndarray, second: np.ndarray) -> float:
        return second.mean() - first.mean()

    compare(
        "5 changes in the mean",
        (change, change),
        lambda: of_each(lambda rows: ours.explain("y", rows, baseline=old).table.contribution),
        lambda: of_each(
            lambda rows: gcm.distribution_change(theirs, old, rows, "y", difference_estimation_func=difference)
        ),
    )


def planted_faults(models: int) -> None:
    """Both tools learn from the bare graph. One ancestor is moved by 3 of its sds, in the row where that shows most."""
    hits = np.zeros(2, int)
    for seed in range(models):
        study = scmlang.generate(2, 4, preset="additive_noise", edge_density=0.3, seed=seed)
        graph = study.model.graph
        cause = np.random.default_rng(seed).choice(sorted(nx.ancestors(graph, "X5") | {"X5"}))
        rows = study.model.do(f"{cause} += {3 * study.data[cause].std()}").sample(20, seed + 1000)
        row = rows.loc[[(rows.X5 - study.model.sample(20, seed + 1000).X5).abs().idxmax()]]
        theirs = gcm.attribute_anomalies(dowhy_model(graph, study.data), "X5", row)
        hits += [
            own_model(graph, study.data).explain("X5", row).table.index[0] == cause,
            max(theirs, key=lambda name: theirs[name][0]) == cause,
        ]
        print(f"The top cause is right in {hits[0]} of {seed + 1} models; with DoWhy, in {hits[1]}.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["kinds", "faults"])
    parser.add_argument("--models", type=int, default=50)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    gcm.config.disable_progress_bars()
    gcm.util.general.set_random_seed(0)
    kinds() if options.part == "kinds" else planted_faults(options.models)


if __name__ == "__main__":
    main()
