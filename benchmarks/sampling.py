"""Sampling, loading and start-up."""

from __future__ import annotations

import gzip
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyagrum
import pyro
import pyro.distributions as dist
import torch
from dowhy import gcm
from harness import Job, Row, best_time, compare
from linear import Linear
from pgmpy.readwrite import BIFReader

import scmlang

ROWS = 1_000_000
SMOKING = Path(__file__).parent.parent / "models/smoking.scm"
MIXED = """
age ~ Gamma(9, rate=0.2)
male ~ Bernoulli(0.5)
income ~ LogNormal(1 + 0.02 * age + 0.1 * male, 0.5)
region ~ Categorical(logits=[0, 0.1 * income, -0.01 * age])
visits ~ Poisson(exp(0.02 * age - 0.05 * income))
adherence ~ Beta(2 + male, 3)
dose ~ Weibull(shape=1.5, scale=1 + 0.1 * visits)
marker ~ StudentT(5, tanh(dose * adherence) + 0.3 * region, 1)
wait ~ Exponential(rate=softplus(marker))
outcome ~ Laplace(sin(marker) + sqrt(wait), 0.5)
event ~ Bernoulli(logit=outcome - 1)
"""


def real(value: float) -> torch.Tensor:
    return torch.tensor(value, dtype=torch.float64)


def pyro_mixed(rows: int) -> None:
    with pyro.plate("rows", rows):
        age = pyro.sample("age", dist.Gamma(real(9), 0.2))
        male = pyro.sample("male", dist.Bernoulli(real(0.5)))
        income = pyro.sample("income", dist.LogNormal(1 + 0.02 * age + 0.1 * male, 0.5))
        logits = torch.stack([torch.zeros_like(age), 0.1 * income, -0.01 * age], -1)
        region = pyro.sample("region", dist.Categorical(logits=logits))
        visits = pyro.sample("visits", dist.Poisson(torch.exp(0.02 * age - 0.05 * income)))
        adherence = pyro.sample("adherence", dist.Beta(2 + male, 3.0))
        dose = pyro.sample("dose", dist.Weibull(1 + 0.1 * visits, 1.5))
        marker = pyro.sample("marker", dist.StudentT(5.0, torch.tanh(dose * adherence) + 0.3 * region, 1.0))
        wait = pyro.sample("wait", dist.Exponential(torch.nn.functional.softplus(marker)))
        outcome = pyro.sample("outcome", dist.Laplace(torch.sin(marker) + torch.sqrt(wait), 0.5))
        pyro.sample("event", dist.Bernoulli(logits=outcome - 1))


def unpacked(networks: Path, name: str, folder: str) -> str:
    path = next(networks.glob(f"{name}.bif*"))
    plain = Path(folder, f"{name}.bif")
    plain.write_bytes(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())
    return str(plain)


def pyro_network(network: pyagrum.BayesNet, rows: int) -> Job:
    tables = [network.cpt(node) for node in network.topologicalOrder()]
    steps = [(table.names[0], table.names[:0:-1], torch.from_numpy(table.toarray())) for table in tables]

    def sample() -> object:
        values: dict[str, torch.Tensor] = {}
        with pyro.plate("rows", rows):
            for name, parents, table in steps:
                values[name] = pyro.sample(name, dist.Categorical(table[tuple(values[each] for each in parents)]))
        return values

    return sample


def network_row(path: str) -> Row:
    ours, agrum, pgmpy = scmlang.load(path), pyagrum.loadBN(path), BIFReader(path).get_model()
    # These two take many minutes, and much memory, for a million rows of a large network.
    share = 1 if len(ours.variables) < 100 else 20
    peers = {
        "Pyro": best_time(pyro_network(agrum, ROWS)),
        "pyAgrum": share * best_time(lambda: pyagrum.BNDatabaseGenerator(agrum).drawSamples(ROWS // share)),
        "pgmpy": share * best_time(lambda: pgmpy.simulate(ROWS // share, show_progress=False)),
    }
    return Row(f"1M rows of {Path(path).stem}", best_time(lambda: ours.sample(ROWS)), peers)


def process(*args: object) -> Job:
    return lambda: subprocess.run([sys.executable, *map(str, args)], check=True, capture_output=True)


def linear(networks: Path | None) -> Iterator[Row]:
    model = Linear()
    ours, pgmpy = model.scmlang(), model.pgmpy()
    dowhy = model.dowhy(ours.sample(2000, seed=0))
    for rows, label in ((ROWS, "1M"), (100, "100")):
        peers = {
            "pgmpy": lambda rows=rows: pgmpy.simulate(rows),
            "Pyro": lambda rows=rows: model.pyro(rows),
            "DoWhy": lambda rows=rows: gcm.draw_samples(dowhy, rows),
        }
        yield compare(f"{label} rows, 50 linear Gaussian variables", lambda rows=rows: ours.sample(rows), peers)
    single = {"Pyro": lambda: model.pyro(ROWS, torch.float32)}
    yield compare("1M rows of those in float32", lambda: ours.sample(ROWS, dtype=torch.float32), single)


def mixed(networks: Path | None) -> Iterator[Row]:
    model = scmlang.loads(MIXED)
    yield compare(
        "1M rows, 11 nonlinear variables of mixed families",
        lambda: model.sample(ROWS),
        {"Pyro": lambda: pyro_mixed(ROWS)},
    )


def discrete(networks: Path | None) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        for name in ("alarm", "pigs", "munin") if networks else ():
            yield network_row(unpacked(networks, name, folder))


def loading(networks: Path | None) -> Iterator[Row]:
    if networks:
        with tempfile.TemporaryDirectory() as folder:
            path = unpacked(networks, "pigs", folder)
            yield compare(
                "Loading pigs.bif", lambda: scmlang.load(path), {"pgmpy": lambda: BIFReader(path).get_model()}
            )


def start_up(networks: Path | None) -> Iterator[Row]:
    torch_alone = {"`import torch`": best_time(process("-c", "import torch"))}
    commands = {
        "run --do": ("run", SMOKING, "--do", "smoking=0"),
        "run": ("run", SMOKING),
        "check": ("check", SMOKING),
        "--help": ("--help",),
    }
    for name, args in commands.items():
        yield Row(f"`scmlang {name}`, whole process", best_time(process("-m", "scmlang", *args)), torch_alone)


BENCHMARKS = (linear, mixed, discrete, loading, start_up)
