"""Summaries and answers, as people read them and as JSON."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TextIO

from scmlang.cli import display

if TYPE_CHECKING:
    from scmlang.infer.questions import Answer
    from scmlang.infer.summary import Figures, Line


def print_summary(lines: Sequence[Line], file: TextIO) -> None:
    def mean(figures: Figures, signed: bool = False) -> str:
        return display.estimate(figures.mean, figures.stderr, signed) + "*" * figures.heavy_tails

    table = []
    for variable, label, actual, changed, difference in lines:
        name = variable if label is None else f"{variable} = {label}"
        if changed and difference:
            table.append(
                [name, mean(actual), mean(changed), mean(difference, True), display.error_text(difference.stderr)]
            )
        else:
            spread = [None if label else actual.sd, actual.min, actual.max]
            table.append([name, mean(actual), display.error_text(actual.stderr), *map(display.number, spread)])
    headers = ["variable", "mean", "std. error", "sd", "min", "max"]
    if lines[0].changed:
        headers = ["variable", "actual", "changed", "difference", "std. error"]
    used = [at for at in range(len(headers)) if any(row[at] for row in table)]
    print(file=file)
    display.print_table([headers[at] for at in used], [[row[at] for at in used] for row in table], file)
    if any(figures and figures.heavy_tails for line in lines for figures in line[2:]):
        print_notes(["* The tails are too heavy for this mean and its error to be trusted."], file)


def print_notes(notes: Iterable[str], file: TextIO) -> None:
    for at, note in enumerate(notes):
        print("\n" * (not at) + display.printable(note), file=file)


def print_answers(answers: Sequence[Answer], file: TextIO) -> None:
    table = [
        [
            answer.title,
            display.estimate(answer.value, answer.stderr),
            "unknown" if math.isinf(answer.stderr) else display.error_text(answer.stderr),
            f"exact ({answer.engine})" if answer.method == "exact" and answer.engine else answer.method,
        ]
        for answer in answers
    ]
    display.print_table(["query", "value", "std. error", "method"], table, file, left=(0, 3))
    several = len({answer.query for answer in answers}) > 1
    print_notes(
        dict.fromkeys(f"{answer.query}: " * several + note for answer in answers for note in answer.notes), file
    )


def answers_as_json(answers: Sequence[Answer]) -> list[dict[str, Any]]:
    fields = ("query", "value", "stderr", "method", "engine", "at", "notes", "evidence")
    return [{name: getattr(answer, name) for name in fields} for answer in answers]
