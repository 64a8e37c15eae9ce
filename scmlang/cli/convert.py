from __future__ import annotations

import sys
from typing import Annotated

import typer

from scmlang.cli import options


def convert(
    model: options.Model,
    output: Annotated[str, typer.Argument(metavar="OUT", help="The .scm file to write, or - for the screen.")],
    set_: options.Set = None,
) -> None:
    """Write a model in another format, chosen by the extension.

    \b
    Example:
      scmlang convert alarm.bif alarm.scm
    """
    from scmlang.formats.models import model_text, write_model

    options.protect_inputs(output, model)
    program = options.read(model, set_)
    if output == "-":
        sys.stdout.write(model_text(program))
    else:
        write_model(program, output)
        print(f"wrote {output}", file=sys.stderr)
