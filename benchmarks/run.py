"""Print scmlang's times beside its peers', as a Markdown table."""

from __future__ import annotations

import argparse
import logging
import warnings
from pathlib import Path

import families
import fitting
import queries
import sampling
import shapes
from dowhy import gcm

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (each for module in (sampling, families, shapes, queries, fitting) for each in module.BENCHMARKS)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(BENCHMARKS)}; all by default")
    parser.add_argument("--networks", type=Path, help="a folder with bnlearn's BIF files, plain or gzipped")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    gcm.config.disable_progress_bars()
    print("| Work | scmlang | Peers | Fastest peer / scmlang |\n|---|---|---|---|")
    for name in options.names or BENCHMARKS:
        for row in BENCHMARKS[name](options.networks):
            print(row, flush=True)


if __name__ == "__main__":
    main()
