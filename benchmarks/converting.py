"""Check each network in some folders against pyAgrum and pgmpy, in both directions, and time its reading."""

from __future__ import annotations

import argparse
import gzip
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pgmpy
import pyagrum
from harness import shown
from pgmpy.models import LinearGaussianBayesianNetwork
from pgmpy.readwrite import BIFReader, XMLBIFReader

import scmlang
from scmlang.ir.printer import show_name

CHECKED = 5


def timed(job: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return job(), time.perf_counter() - start


def gap(model: scmlang.ProbabilisticModel, network: Any) -> float:
    """The largest difference in the marginals of some variables from all over the network."""
    names, gaps = list(model.variables), [0.0]
    for at in np.linspace(0, len(names) - 1, CHECKED).astype(int).tolist():
        own = names[at] if network.exists(names[at]) else at
        with suppress(scmlang.ScmError):
            ours = model.query(f"P({show_name(names[at])})")
            theirs = pyagrum.VariableElimination(network)
            theirs.addTarget(own)
            gaps += [np.abs(ours.value.to_numpy() - theirs.posterior(own).toarray()).max()] * (ours.method == "exact")
    return max(gaps)


def check(path: Path, folder: Path) -> str:
    plain = folder / path.name.removesuffix(".gz")
    plain.write_bytes(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())
    model, ours = timed(lambda: scmlang.load(plain))
    cells = [shown(ours)]
    if plain.suffix == ".json":
        model.save(folder / "out.json")
        first, second = (LinearGaussianBayesianNetwork.load(str(each)) for each in (plain, folder / "out.json"))
        same = all(np.allclose(cpd.beta, second.get_cpds(cpd.variable).beta) for cpd in first.cpds)
        last = list(first)[-1]
        spreads = [each.query(f"Var({show_name(last)})").value for each in (model, scmlang.load(second))]
        cells.append(f"same: {same and np.isclose(*spreads)}")
    elif plain.suffix != ".txt":
        try:
            network, theirs = timed(lambda: pyagrum.loadBN(str(plain)))
            for node in network.nodes() if plain.suffix == ".net" else ():
                network.cpt(node).normalizeAsCPT()
            cells.append(f"pyAgrum {shown(theirs)}, gap {gap(model, network):.0e}")
        except pyagrum.GumException:
            cells.append("pyAgrum fails")
        for extension, reader in ((".bif", BIFReader), (".bifxml", XMLBIFReader)):
            model.save(out := folder / f"out{extension}")
            network, theirs = timed(lambda: reader(str(out)).get_model())  # noqa: B023
            gaps = gap(model, pyagrum.loadBN(str(out))), gap(scmlang.load(network), pyagrum.loadBN(str(out)))
            cells.append(f"our {extension}: pgmpy {shown(theirs)}, gap {max(gaps):.0e}")
    return " | ".join([path.name, *cells])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, default=[Path(pgmpy.__file__).parent / "utils/example_models"])
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    scmlang.loads("x")
    with tempfile.TemporaryDirectory() as scratch:
        for file in sorted(each for folder in parser.parse_args().folders for each in folder.glob("*.*")):
            try:
                print(check(file, Path(scratch)), flush=True)
            except scmlang.ScmError as error:
                print(f"{file.name} | {error}")
