"""What several commands take."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Annotated

import typer

from scmlang.errors import ScmError, Source
from scmlang.ir.program import Program

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A .scm or .bif file.")]
Do = Annotated[
    list[str] | None,
    typer.Option("--do", metavar="I", help="Intervene: x=0, 'x += 1', 'x ~ Normal(0, 1)' or a name. Repeatable."),
]
Set = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Change a param or const in every world.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Device = Annotated[str | None, typer.Option("--device", metavar="DEVICE", help="A torch device, such as cuda.")]


def read(model: str, overrides: Sequence[str] | None = None) -> Program:
    from scmlang.formats.models import read_model

    return read_model(model, [Source("--set", text) for text in overrides or ()])


def protect_inputs(output: str | None, *inputs: str | None) -> None:
    for path in inputs:
        if output and path and os.path.exists(output) and os.path.exists(path) and os.path.samefile(output, path):
            raise ScmError(f"writing {output} would replace an input; choose another name")
