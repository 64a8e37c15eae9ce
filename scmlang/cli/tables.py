"""A command's data file, and the tables that it writes beside that file's columns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from scmlang.errors import ScmError, counted, listing
from scmlang.infer.questions import Questions
from scmlang.infer.tally import Effort
from scmlang.infer.units import Units
from scmlang.ir.program import Query, Variables
from scmlang.ir.types import REAL, Type

if TYPE_CHECKING:
    from scmlang.data import Batch, DataFile
    from scmlang.infer.columns import Array
    from scmlang.infer.questions import Answer


def open_data(path: str | None, variables: Variables, given: str | None, columns: str | None) -> DataFile | None:
    if path is None:
        return None
    from scmlang.data import DataFile

    return DataFile(path, variables, given, columns)


def describe(source: DataFile, rows: int) -> str:
    return f"{source.path}: {counted(rows, 'row')}; evidence: {listing(source.evidence, 60) or 'none'}"


def in_pieces(source: DataFile, rows: int) -> Iterator[Batch]:
    rows = max(rows, 1)
    for batch in source.batches():
        for start in range(0, batch.units.count, rows):
            yield batch._replace(
                units=batch.units[start : start + rows], cells=[each[start : start + rows] for each in batch.cells]
            )


def ask(
    variables: Variables,
    queries: Sequence[Query],
    source: DataFile | None,
    output: str | None,
    effort: Effort,
    seed: int,
    progress: Callable[[str, int, None], object],
) -> tuple[Questions, int, Units]:
    """The questions with all the file's units added; how many there were; and some from all over the file."""
    effort, count, samples = replace(effort, units=source.rows_at_least if source else 1), 0, []
    questions = Questions(variables, queries, source.evidence if source else [], effort).begin(seed)
    if source is None:
        questions.add(Units())
        return questions, 0, Units()
    with beside_data(output, source, questions.columns) if output else nullcontext() as write:
        for batch in in_pieces(source, 2**19 // len(questions.rows)):
            own = questions.add(batch.units)
            if write:
                write(batch, [column for pair in own for column in pair])
            samples.append(batch.units.sample())
            count += batch.units.count
            progress(f"{count:,} rows", count, None)
    return questions, count, Units.joined(samples).sample()


@contextmanager
def beside_data(
    path: str, source: DataFile, names: Sequence[str], types: Sequence[Type] | None = None
) -> Iterator[Callable[[Batch, Sequence[Array]], None]]:
    """Writes the data's columns and some new ones, which may have several rows for each of the data's.

    With `types`, the new columns are the model's, and each takes the place of the data's own.
    """
    from scmlang.formats.writer import writing_table

    if not types and (clash := set(names) & set(source.headers)):
        raise ScmError(f"{source.path} already has a column `{clash.pop()}`; rename it, or the query")
    place = {name: at for at, name in enumerate(names)}
    replaced = {at: place[name] for at, name in source.known.items() if types and name in place}
    added = sorted(set(range(len(names))) - set(replaced.values()))
    headers = [names[replaced[at]] if at in replaced else name for at, name in enumerate(source.headers)]
    with writing_table(path, headers + [names[at] for at in added]) as writer:

        def write(batch: Batch, values: Sequence[Array]) -> None:
            new = [writer.column(column, types[at] if types else REAL) for at, column in enumerate(values)]
            repeats = len(values[0]) // batch.units.count
            rows = np.repeat(np.arange(batch.units.count), repeats)

            def kept(cells: Any) -> Any:
                cells = cells if source.table.separator else writer.as_text(cells)
                return cells.take(rows) if repeats > 1 else cells

            old = [new[replaced[at]] if at in replaced else kept(cells) for at, cells in enumerate(batch.cells)]
            for at, name in source.known.items() if source.cells.met_commas else ():
                # Beside the answers' decimal points, the evidence's decimal commas could not be read back.
                if at not in replaced and name in batch.units.columns and not source.schema.types[name].levels:
                    old[at] = kept(writer.column(batch.units.columns[name], REAL).cast("string"))
            writer.write(writer.encode(old + [new[at] for at in added]))

        yield write


def write_answers(path: str, answers: Sequence[Answer]) -> None:
    import pyarrow as pa

    from scmlang.formats.writer import writing_table

    places = list(dict.fromkeys(key for answer in answers for key in answer.at))
    fields = {name: [getattr(answer, name) for answer in answers] for name in ("query", "value", "stderr", "method")}
    for key in places:
        own = [answer.at.get(key) for answer in answers]
        mixed = any(isinstance(each, str) for each in own)
        fields[key + "_" * (key in fields)] = [each if each is None or not mixed else str(each) for each in own]
    with writing_table(path, list(fields)) as writer:
        writer.write(writer.encode([writer.as_text(pa.array(column)) for column in fields.values()]))
