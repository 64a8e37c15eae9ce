"""Models of other shapes, files in and out, and growth with size."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import pyagrum
from dowhy import gcm
from harness import Row, best_time, compare
from linear import Linear
from sampling import process, pyro_network

import scmlang

ROWS = 100_000
_PEER = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import pandas, linear; model = linear.Linear(); "


def shapes(networks: Path | None) -> Iterator[Row]:
    for size, shape in ((1000, "chain"), (200, "two layers")):
        model = Linear(size, 1, shape)
        ours, pgmpy = model.scmlang(), model.pgmpy()
        peers = {"Pyro": lambda model=model: model.pyro(ROWS), "pgmpy": lambda pgmpy=pgmpy: pgmpy.simulate(ROWS)}
        yield compare(f"100,000 rows, {size:,} linear variables in {shape}", lambda ours=ours: ours.sample(ROWS), peers)
    pyagrum.initRandom(1)
    network = pyagrum.BNGenerator().generate(30, 50, 12)
    with tempfile.TemporaryDirectory() as folder:
        pyagrum.saveBN(network, path := f"{folder}/random.bif")
        ours = scmlang.load(path)
    for rows in (ROWS, 100):
        peers = {
            "Pyro": pyro_network(network, rows),
            "pyAgrum": lambda rows=rows: pyagrum.generateSample(network, rows)[0],
        }
        yield compare(f"{rows:,} rows, 30 random tables of up to 12 labels", lambda rows=rows: ours.sample(rows), peers)


def generated(networks: Path | None) -> Iterator[Row]:
    """Each tool runs the model that it has chosen and fitted."""
    study = scmlang.generate(3, 9, preset="additive_noise", rows=2000, seed=11)
    graph = study.model.graph.copy()
    ours, theirs = scmlang.load(graph).fit(study.data), gcm.InvertibleStructuralCausalModel(graph)
    gcm.auto.assign_causal_mechanisms(theirs, study.data)
    gcm.fit(theirs, study.data)
    for count in (ROWS, 100):
        rows, work = study.model.sample(count, seed=1), f"{count:,} rows of a fitted generated model"
        yield compare(work, lambda n=count: ours.sample(n), {"DoWhy": lambda n=count: gcm.draw_samples(theirs, n)})
        peer = {"DoWhy": lambda rows=rows: gcm.counterfactual_samples(theirs, {"X0": lambda _: 0.5}, rows)}
        yield compare("Their counterfactuals", lambda rows=rows: ours.counterfactual(rows, do="X0 = 0.5"), peer)


def files(networks: Path | None) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        model, rows, out = (f"{folder}/{name}" for name in ("model.scm", "rows.csv", "out.csv"))
        Linear().scmlang().save(model)
        count = 3 * ROWS
        yield compare(
            f"`run -o`: {count:,} rows of 50 columns to CSV, whole process",
            process("-m", "scmlang", "run", model, "-n", count, "-o", rows),
            {"pgmpy and pandas": process("-c", _PEER + f"model.pgmpy().simulate({count}).to_csv({out!r})")},
        )
        changed = "linear.gcm.counterfactual_samples(model.dowhy(rows[:2000]), {'x1': lambda _: 2.0}, rows)"
        yield compare(
            "`run --data --do -o`: their counterfactuals, CSV to CSV",
            process("-m", "scmlang", "run", model, "--data", rows, "--do", "x1 = 2", "-o", out),
            {"DoWhy and pandas": process("-c", _PEER + f"rows = pandas.read_csv({rows!r}); {changed}.to_csv({out!r})")},
        )
        ours = scmlang.load(model)
        yield compare(
            "Reading that file and its likelihood",
            lambda: ours.log_prob(rows),
            {"pandas, reading alone": lambda: pd.read_csv(rows)},
        )


def growth(networks: Path | None) -> Iterator[Row]:
    """The peer is the same work at ten times the size, so a ratio up to 10 is linear growth."""

    def jobs(size: int, rows: int) -> dict[str, float]:
        model = Linear(size).scmlang()
        text, data = model.program.source.text, model.sample(rows, seed=0)
        blank = Linear(size).with_blanks()
        works = {
            "Reading": lambda: scmlang.loads(text),
            "Sampling": lambda: model.sample(rows),
            "Counterfactuals": lambda: scmlang.loads(text).counterfactual(data, do="x1 = 2"),
            "An exact query": lambda: scmlang.loads(text).query(f"E(x1 | x{size - 1} = 1)"),
            "Fitting": lambda: blank.fit(data),
        }
        return {name: best_time(work) for name, work in works.items()}

    base = jobs(100, 20_000)
    for label, larger in {"variables": jobs(1000, 20_000), "rows": jobs(100, 200_000)}.items():
        for name in base if label == "variables" else ("Sampling", "Counterfactuals", "Fitting"):
            yield Row(f"{name}: 100 variables, 20,000 rows", base[name], {f"10 times the {label}": larger[name]})


BENCHMARKS = (shapes, generated, files, growth)
