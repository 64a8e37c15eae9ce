from __future__ import annotations

import sys
from typing import Annotated

import typer

from scmlang.cli import display, options, reports
from scmlang.seeds import TOLERANCE, answer_seed


def fit(
    model: options.Model,
    data: options.Table,
    output: Annotated[
        str | None,
        typer.Option("-o", "--output", metavar="FITTED", help="The .scm file to write, or - for the screen."),
    ] = None,
    weights: options.Weights = None,
    interventions: options.Interventions = None,
    columns: options.Columns = None,
    set_: options.Set = None,
    seed: options.Seed = None,
    tolerance: options.Tolerance = TOLERANCE,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Let the fitted model replace MODEL.")] = False,
    as_json: options.Json = False,
) -> None:
    """Learn a model's blanks, params and missing mechanisms from data.

    \b
    Examples:
      scmlang fit graph.scm people.csv -o fitted.scm
      scmlang fit models/kidney_stones.scm models/kidney_stones.csv --weights patients -o fitted.scm
    """
    from scmlang.formats.models import model_text, require_model_name, write_model

    options.protect_inputs(output, data)
    options.protect_inputs(output, None if overwrite else model, remedy=", or add --overwrite")
    if output and output != "-":
        require_model_name(output)
    program = options.read(model, set_)

    from scmlang.learn import front

    with display.stages() as progress:
        request = front.Request(data, weights, interventions, columns, answer_seed(seed), tolerance, progress=progress)
        fitted, report = front.fit(program, request)
    if output == "-":
        sys.stdout.write(model_text(fitted, on_screen=True))
    elif output:
        write_model(fitted, output)
    file = sys.stderr if output == "-" else sys.stdout
    if as_json:
        display.print_json(reports.fit_as_json(report), file)
    else:
        reports.print_fit(report, data, file)
    if output != "-":
        sys.stdout.flush()
        print(f"wrote {output}" if output else "To keep the fitted model, add -o FITTED.scm", file=sys.stderr)
