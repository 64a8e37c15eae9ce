"""Counterfactuals and queries."""

from __future__ import annotations

import random
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyagrum
import pyro
import pyro.distributions as dist
import torch
from dowhy import gcm
from harness import Row, best_time, compare
from linear import Linear
from pgmpy.inference import VariableElimination
from pgmpy.readwrite import BIFReader
from sampling import ROWS, real, unpacked

import scmlang

QUERIES = 40
"""More than scmlang keeps compiled, so that each is read and planned anew."""
CONFOUNDED = """
latent u ~ Normal(0, 1)
x ~ Bernoulli(logit=1.5 * u)
m ~ Normal(tanh(u) + x, 0.7)
y ~ Normal(sin(m) + x * u, 0.5)
"""


def counterfactuals(networks: Path | None) -> Iterator[Row]:
    model = Linear()
    ours = model.scmlang()
    data = ours.sample(ROWS, seed=0)
    dowhy = model.dowhy(data[:2000])
    for rows, label in ((data, "1M"), (data[:100], "100")):
        yield compare(
            f"Counterfactuals for {label} rows, 50 linear variables",
            lambda rows=rows: ours.counterfactual(rows, do="x1 = 2"),
            {"DoWhy": lambda rows=rows: gcm.counterfactual_samples(dowhy, {"x1": lambda _: 2.0}, rows)},
        )


def agrum_posterior(network: pyagrum.BayesNet, target: str, evidence: dict[str, str]) -> object:
    engine = pyagrum.LazyPropagation(network)
    engine.setEvidence(evidence)
    engine.addTarget(target)
    return engine.posterior(target)


def exact_rows(path: str) -> Iterator[Row]:
    ours, agrum, pgmpy = scmlang.load(path), pyagrum.loadBN(path), VariableElimination(BIFReader(path).get_model())
    pick, data = random.Random(0), ours.sample(10_000, seed=0).astype(str)
    cases = []
    for at in range(QUERIES):
        target, *seen = pick.sample(list(ours.variables), 6)
        cases.append((target, data.loc[at, seen].to_dict()))
    texts = [
        f"P({target} | {', '.join(f'{name} = {value!r}' for name, value in seen.items())})" for target, seen in cases
    ]
    peers = {
        "pgmpy": lambda: [pgmpy.query([target], seen, show_progress=False) for target, seen in cases],
        "pyAgrum": lambda: [agrum_posterior(agrum, *case) for case in cases],
    }
    row = compare(f"One exact query on {Path(path).stem}", lambda: [ours.query(text) for text in texts], peers)
    yield Row(row.work, row.ours / QUERIES, {name: time / QUERIES for name, time in row.peers.items()})

    target, seen = cases[0]
    again = {"pgmpy": lambda: [pgmpy.query([target], seen, show_progress=False) for _ in range(QUERIES)]}
    row = compare(
        f"One query asked again, on {Path(path).stem}", lambda: [ours.query(texts[0]) for _ in range(QUERIES)], again
    )
    yield Row(row.work, row.ours / QUERIES, {name: time / QUERIES for name, time in row.peers.items()})

    evidence = data[list(seen)]
    engine = pyagrum.LazyPropagation(agrum)
    engine.addTarget(target)

    def loop() -> None:
        for facts in evidence.to_dict("records"):
            engine.updateEvidence(facts)
            engine.posterior(target)

    work = f"That query for 10,000 rows of evidence, on {Path(path).stem}"
    yield compare(work, lambda: ours.query(f"P({target})", evidence, per_unit=True), {"pyAgrum": loop})


def exact(networks: Path | None) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        for name in ("alarm", "pigs", "andes") if networks else ():
            yield from exact_rows(unpacked(networks, name, folder))


def pyro_confounded(draws: int) -> float:
    """Vectorised importance sampling, with the abduction written by hand."""

    def model() -> torch.Tensor:
        with pyro.plate("draws", draws):
            u = pyro.sample("u", dist.Normal(real(0), 1.0))
            x = pyro.sample("x", dist.Bernoulli(logits=1.5 * u), obs=real(1))
            m = pyro.sample("m", dist.Normal(torch.tanh(u) + x, 0.7))
            y = pyro.sample("y", dist.Normal(torch.sin(m) + x * u, 0.5), obs=real(1.8))
        return torch.sin(m - x) + y - torch.sin(m) - x * u

    trace = pyro.poutine.trace(model).get_trace()
    trace.compute_log_prob(lambda name, site: site["is_observed"])
    weights = torch.softmax(trace.nodes["x"]["log_prob"] + trace.nodes["y"]["log_prob"], 0)
    return float(weights @ trace.nodes["_RETURN"]["value"])


def confounded(networks: Path | None) -> Iterator[Row]:
    """Effective samples are measured alike for both: the posterior variance over that of 1,000 answers."""
    model, query = scmlang.loads(CONFOUNDED), "(y{x = 0} | x = 1, y = 1.8)"
    variance = model.query("Var" + query, n=2**22).value
    draws = 2**20
    jobs = {
        "scmlang": lambda n, seed=0: model.query("E" + query, n=n, seed=seed).value,
        "Pyro": lambda n, seed=0: pyro_confounded(n),
    }
    times = {}
    for name, job in jobs.items():
        share = variance / np.var([job(2**14, seed) for seed in range(1000)]) / 2**14
        times[name] = best_time(lambda job=job: job(draws)) * 1e6 / (share * draws)
    yield Row("1M effective samples, nonlinear with a latent confounder", times.pop("scmlang"), times)


BENCHMARKS = (counterfactuals, exact, confounded)
