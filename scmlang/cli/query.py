from __future__ import annotations

import sys
from contextlib import ExitStack
from dataclasses import replace
from typing import Annotated

import typer

from scmlang.cli import display, options, reports
from scmlang.errors import ScmError
from scmlang.seeds import TOLERANCE, answer_seed


def query(
    model: options.Model,
    queries: Annotated[
        list[str] | None, typer.Argument(metavar="QUERY...", help="As text or by name. By default, the file's own.")
    ] = None,
    data: options.Data = None,
    given: options.Given = None,
    columns: options.Columns = None,
    set_: options.Set = None,
    draws: Annotated[
        int | None, typer.Option("-n", metavar="N", help="Draws, for each row of data, if a sampler is needed.")
    ] = None,
    seed: options.Seed = None,
    tolerance: options.Tolerance = TOLERANCE,
    output: Annotated[
        str | None,
        typer.Option(
            "-o", "--output", metavar="OUT", help="Write the answers, or with --data each unit's: .csv, .parquet or -."
        ),
    ] = None,
    plot: options.Plot = None,
    as_json: options.Json = False,
) -> None:
    """Answer questions of seeing, doing and imagining.

    \b
    Examples:
      scmlang query models/smoking.scm 'P(cancer | smoking)' 'P(cancer | do(smoking = 1))'
      scmlang query models/smoking.scm 'P(not cancer{smoking = 0} | smoking, cancer)'
      scmlang query models/smoking.scm effect --data people.csv -o effects.csv
      scmlang query models/heart_rate.scm 'E(heart_rate{exercise = e}) for e in [0, 0.5, 1]' --plot curve.png
    """
    from scmlang.ir.intervene import realize
    from scmlang.syntax.fragments import Fragments

    options.need_data(data, given=given, columns=columns)
    options.protect_inputs(output, model, data)
    program = options.read(model, set_)
    fragments = Fragments(program)
    asked = [fragments.query(text) for text in dict.fromkeys(queries or program.queries)]
    if not asked:
        raise ScmError(f"{model} names no query; give one, such as 'P(y | do(x = 1))'")

    from scmlang import plots
    from scmlang.cli import tables
    from scmlang.compile.modules import bound, starting_parameters, stored_nets
    from scmlang.infer.questions import Questions
    from scmlang.infer.scene import with_values
    from scmlang.infer.tally import Effort
    from scmlang.infer.units import Units

    plots.require_picture_name(plot)
    variables = with_values(bound(realize(program), stored_nets(program)), starting_parameters(program.variables))
    effort = Effort.asked(draws, tolerance, per_unit=bool(output and data))
    source = tables.open_data(data, variables, given, columns)
    effort = replace(effort, units=source.rows_at_least if source else 1)
    questions = Questions(variables, asked, source.evidence if source else [], effort).begin(answer_seed(seed))
    count = 0
    with ExitStack() as stack:
        writer = (
            stack.enter_context(tables.beside_data(output, source, questions.columns)) if output and source else None
        )
        advance = stack.enter_context(display.progress(None))
        for batch in tables.in_pieces(source, 2**19 // len(questions.rows)) if source else ():
            own = questions.add(batch.units)
            if writer:
                writer(batch, [column for pair in own for column in pair])
            count += batch.units.count
            advance(batch.units.count)
        if not source:
            questions.add(Units())
        answers = questions.answers(program.remarks)
    if output and not source:
        tables.write_answers(output, answers)
    if plot:
        plots.plot_answers(answers, plot)
    file = sys.stderr if output == "-" else sys.stdout
    if as_json:
        display.print_json(reports.answers_as_json(answers), file)
        return
    if source:
        print(tables.describe(source, count) + "\n", file=file)
    reports.print_answers(answers, file)
