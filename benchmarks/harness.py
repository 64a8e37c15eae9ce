"""Timing scmlang beside its peers."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

Job = Callable[[], object]
PATIENCE, SHORTEST_RUN = 3.0, 0.05


class Row(NamedTuple):
    work: str
    ours: float
    peers: dict[str, float]

    def __str__(self) -> str:
        peers = ", ".join(
            f"{name} {shown(time)}" for name, time in sorted(self.peers.items(), key=lambda item: item[1])
        )
        return f"| {self.work} | {shown(self.ours)} | {peers} | {min(self.peers.values()) / self.ours:.3g}x |"


def shown(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def best_time(job: Job) -> float:
    """The best of up to 7 runs, stopping once they have taken 3 seconds. A quick job's run is the mean of a loop."""
    times: list[float] = []
    while len(times) < 7 and sum(times) < PATIENCE:
        gc.collect()
        spent, calls = 0.0, 0
        while spent < SHORTEST_RUN:
            start = time.perf_counter()
            result = job()
            spent, calls = spent + time.perf_counter() - start, calls + 1
            del result
        times.append(spent / calls)
    return min(times)


def compare(work: str, ours: Job, peers: Mapping[str, Job]) -> Row:
    return Row(work, best_time(ours), {name: best_time(job) for name, job in peers.items()})
