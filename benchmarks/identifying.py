"""Print identification's times beside its peers', and check its verdicts against y0's."""

from __future__ import annotations

import argparse
import multiprocessing
import random
import sys
import time
import warnings
from pathlib import Path

import networkx as nx
from harness import Job, best_time, shown

import scmlang

PATIENCE = 30


def layered(size: int, seed: int, latents: int = 0) -> tuple[nx.DiGraph, str, str]:
    """Each variable has 3 parents among the 30 before it. The treatment is a parent of the last one."""
    pick, graph = random.Random(seed), nx.DiGraph()
    for at in range(1, size):
        graph.add_edges_from((f"v{each}", f"v{at}") for each in pick.sample(range(max(at - 30, 0), at), min(at, 3)))
    treatment = min(graph.pred[f"v{size - 1}"])
    for at in range(latents):
        graph.add_node(f"u{at}", observed="no")
        graph.add_edges_from((f"u{at}", f"v{each}") for each in pick.sample(range(size), 2))
    return graph, treatment, f"v{size - 1}"


def for_y0(graph: nx.DiGraph, treatments: list[str], outcomes: list[str]) -> Job:
    from y0.algorithm.identify import identify_outcomes
    from y0.dsl import Variable
    from y0.graph import NxMixedGraph

    hidden, mixed = {name for name, flag in graph.nodes(data="observed") if flag}, NxMixedGraph()
    for name in graph:
        below = (
            nx.descendants(nx.restricted_view(graph, [], graph.out_edges(set(graph) - hidden - {name})), name) - hidden
        )
        if name in hidden:
            mixed.undirected.add_edges_from(nx.complete_graph(map(Variable, below)).edges)
        else:
            mixed.add_node(Variable(name))
            mixed.directed.add_edges_from((Variable(name), Variable(each)) for each in below)
    return lambda: identify_outcomes(mixed, set(map(Variable, treatments)), set(map(Variable, outcomes)))


def patiently(job: Job) -> str:
    def report() -> None:
        start = time.perf_counter()
        job()
        results.put(time.perf_counter() - start)

    context = multiprocessing.get_context("fork")
    results, process = context.SimpleQueue(), context.Process(target=report)
    process.start()
    process.join(PATIENCE)
    process.kill()
    return shown(results.get()) if not results.empty() else "fails" if process.exitcode == 1 else f"over {PATIENCE} s"


def times() -> None:
    from dowhy.causal_identifier import EstimandType, identify_effect_auto

    print("| Variables, latents | scmlang: up to 100 sets | DoWhy | y0 |\n|---|---|---|---|")
    for size, latents in ((20, 0), (50, 10), (500, 0), (500, 100)):
        graph, x, y = layered(size, 0, latents)
        measured = [name for name in graph if name.startswith("v")]
        ours = best_time(lambda: scmlang.identify(graph, x, y))  # noqa: B023
        theirs = patiently(lambda: identify_effect_auto(graph, [x], [y], measured, EstimandType.NONPARAMETRIC_ATE))  # noqa: B023
        print(f"| {size}, {latents} | {shown(ours)} | {theirs} | {patiently(for_y0(graph, [x], [y]))} |", flush=True)


def verdicts(count: int) -> None:
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from test_identify import random_graph

    theirs, agreed = "", 0
    for seed in range(count):
        graph, _, treatments, outcomes = random_graph(seed, 6 + seed % 3, 2 + seed % 4, 0.5)
        try:
            theirs += str(int(for_y0(graph, treatments, outcomes)() is not None))
        except nx.NetworkXError:
            # y0 loses a node that has no edge left.
            theirs += "-"
        agreed += str(int(scmlang.identify(graph, treatments, outcomes).identified)) == theirs[-1]
    print(f"{agreed} of {count - theirs.count('-')} agree; {theirs.count('1')} are identified. The first are:")
    print(theirs[:400])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["times", "verdicts"])
    warnings.simplefilter("ignore")
    times() if parser.parse_args().part == "times" else verdicts(3000)
