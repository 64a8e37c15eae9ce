from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from scmlang.cli import display, options
from scmlang.errors import counted
from scmlang.seeds import ANSWER_SEED, row_count, seed_or_fresh

if TYPE_CHECKING:
    from scmlang.formats.writer import TableWriter
    from scmlang.infer.summary import Figures, Line


def run(
    model: options.Model,
    do: options.Do = None,
    set_: options.Set = None,
    rows: Annotated[int, typer.Option("-n", "--rows", metavar="N", help="How many units to simulate.")] = 100_000,
    seed: Annotated[
        int | None, typer.Option(metavar="S", help="Fixed for a summary, and fresh with -o, unless given.")
    ] = None,
    output: Annotated[
        str | None, typer.Option("-o", "--output", metavar="OUT", help="Write the rows: .csv, .tsv, .parquet or -.")
    ] = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Simulate a model, and summarise every variable.

    With --do, the same units are shown in the actual and in the changed world.

    \b
    Examples:
      scmlang run models/smoking.scm --do smoking=0
      scmlang run models/smoking.scm --do campaign -n 1000000 -o rows.parquet
    """
    from scmlang.ir.intervene import realize
    from scmlang.ir.worlds import Worlds
    from scmlang.syntax.fragments import Fragments

    options.protect_inputs(output, model)
    rows = row_count(rows, least=1)
    seed = seed_or_fresh(ANSWER_SEED if seed is None and not output else seed)
    program = options.read(model, set_)
    worlds = Worlds(realize(program))
    shown = [worlds.actual]
    if do:
        shown.append(worlds.within(worlds.actual, Fragments(program).intervention(do, "--do")))
        if any(variable.body is None for variable in worlds.actual.variables.values()):
            del shown[0]

    from scmlang.compile.modules import starting_parameters
    from scmlang.infer.columns import column_names
    from scmlang.infer.sampling import Sampler, device_named
    from scmlang.infer.simulation import Simulation

    simulation = Simulation(worlds, shown)
    sampler = Sampler(simulation.plan, starting_parameters(program.variables), seed, device_named(device))
    writing: AbstractContextManager[TableWriter | None] = nullcontext()
    if output:
        from scmlang.formats.writer import writing_table

        writing = writing_table(output, column_names(simulation.variables))
    with writing as writer, display.progress(rows) as advance:
        lines = simulation.summarise(rows, sampler, writer, advance)
    file = sys.stderr if output == "-" else sys.stdout
    if as_json:
        display.print_json({"rows": rows, "seed": seed, "do": do or [], "summary": lines}, file)
        return
    print(f"{model}: {counted(rows, 'unit')}, seed {seed}" + f", do({', '.join(do or ())})" * bool(do), file=file)
    _print_summary(lines, file)


def _print_summary(lines: list[Line], file: TextIO) -> None:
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
    headers = (
        ["actual", "changed", "difference", "std. error"]
        if lines[0].changed
        else ["mean", "std. error", "sd", "min", "max"]
    )
    print(file=file)
    display.print_table(["variable", *headers], table, file)
    if any(figures and figures.heavy_tails for line in lines for figures in line[2:]):
        print("\n* The tails are too heavy for this mean and its error to be trusted.", file=file)
