"""Print the deep mechanisms' errors and times beside their peers', as a Markdown table."""

from __future__ import annotations

import argparse
import copy
import logging
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import causalflows
import deep_models
import networkx as nx
import pandas as pd
import torch
from deep_models import Counterfactual, counterfactual_error
from dowhy import gcm

import scmlang

Fit = Callable[[scmlang.ProbabilisticModel, pd.DataFrame], Counterfactual]


def flows(truth: scmlang.ProbabilisticModel, rows: pd.DataFrame) -> Counterfactual:
    return deep_models.of_model(deep_models.with_flows(truth).fit(rows))


def dowhy(truth: scmlang.ProbabilisticModel, rows: pd.DataFrame) -> Counterfactual:
    model = gcm.InvertibleStructuralCausalModel(nx.DiGraph(truth.graph.edges))
    gcm.auto.assign_causal_mechanisms(model, rows)
    gcm.fit(model, rows)
    return lambda new, name, value: gcm.counterfactual_samples(model, {name: lambda _: value}, new)


def causal_flow(kind: type, patience: int) -> Fit:
    """Its README's layers and rate, in batches of 256, until so many epochs bring no gain on 15% of the rows."""

    def fit(truth: scmlang.ProbabilisticModel, rows: pd.DataFrame) -> Counterfactual:
        torch.manual_seed(0)
        mean, sd = rows.mean(), rows.std()
        adjacency = torch.tensor(nx.to_numpy_array(truth.graph, list(rows)).T, dtype=torch.bool) | torch.eye(
            rows.shape[1], dtype=torch.bool
        )
        flow = kind(rows.shape[1], 0, adjacency=adjacency, hidden_features=[128] * 3)
        held, used = torch.tensor(((rows - mean) / sd).to_numpy()).float().tensor_split([len(rows) * 15 // 100])
        optimiser, best, waited, kept = torch.optim.Adam(flow.parameters(), lr=1e-3), torch.inf, 0, flow
        while (waited := waited + 1) <= patience:
            for batch in used[torch.randperm(len(used))].split(256):
                optimiser.zero_grad()
                (-flow().log_prob(batch).mean()).backward()
                optimiser.step()
            with torch.no_grad():
                if (loss := -flow().log_prob(held).mean()) < best:
                    best, waited, kept = loss, 0, copy.deepcopy(flow)

        @torch.no_grad()
        def counterfactual(new: pd.DataFrame, name: str, value: float) -> pd.DataFrame:
            factual = torch.tensor(((new - mean) / sd).to_numpy()).float()
            found = kept().compute_counterfactual(
                factual, list(rows).index(name), float((value - mean[name]) / sd[name])
            )
            return pd.DataFrame(found.numpy(), columns=rows.columns) * sd + mean

        return counterfactual

    return fit


def compare(work: str, text: str, count: int, fits: dict[str, Fit]) -> None:
    truth = scmlang.loads(text)
    for name, fit in fits.items():
        start = time.perf_counter()
        counterfactual = fit(truth, truth.sample(count, seed=0))
        seconds = time.perf_counter() - start
        error = counterfactual_error(truth, counterfactual)
        print(f"| {work}, {count:,} rows | {name} | {error:.3f} | {seconds:.1f} s |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ihdp", type=Path, help="a folder with ihdp_npci_1.csv to ihdp_npci_5.csv")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    gcm.config.disable_progress_bars()
    print("| Work | Method | Error | Time to fit |\n|---|---|---|---|")
    compare("Noise that is not additive", deep_models.NOT_ADDITIVE, 10_000, {"`Flow`": flows, "DoWhy": dowhy})
    kinds = (causalflows.flows.CausalNSF, causalflows.flows.CausalMAF)
    peers = {f"{kind.__name__}, patience {wait}": causal_flow(kind, wait) for kind in kinds for wait in (10, 50)}
    for name, text in deep_models.JAVALOY.items():
        compare(name, text, 25_000, {"`Flow`": flows, **peers})
    for mechanism in ("(t, x)", " ~ Flow(t, x)", " ~ VAE(t, x)"):
        studies = {"Synthetic, 3,500 rows": deep_models.synthetic(mechanism)}
        studies |= {"IHDP 1 to 5": deep_models.ihdp(options.ihdp, mechanism)} if options.ihdp else {}
        for work, found in studies.items():
            print(
                f"| {work} | `y{mechanism}` | {found[:, 0].mean():.3f} | at most {found[:, 1].max():.1f} s |",
                flush=True,
            )


if __name__ == "__main__":
    main()
