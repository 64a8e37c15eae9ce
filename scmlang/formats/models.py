"""Model files, by extension."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from scmlang import files
from scmlang.errors import ScmError, Source
from scmlang.files import PathLike
from scmlang.formats.bif import read_bif
from scmlang.ir.nodes import Const, Learned
from scmlang.ir.printer import show, show_intervention, show_program
from scmlang.ir.program import Program
from scmlang.syntax.checker import read_program

_READERS = {".bif": read_bif}
_NOT_MODELS = (".csv", ".tsv", ".parquet", ".xlsx", ".net", ".xdsl", ".xml", ".bifxml", ".xmlbif", ".json")


def read_model(path: PathLike, overrides: Sequence[Source] = ()) -> Program:
    extension = files.extension(path)
    if extension in _NOT_MODELS:
        raise ScmError(f"cannot read {path} as a model: models are .scm or .bif files")
    source = files.read_source(path)
    if extension not in _READERS:
        return read_program(source, overrides)
    if overrides:
        raise ScmError(f"{path} has no params or consts to set; to intervene on a variable, use --do")
    return _READERS[extension](source)


def write_model(program: Program, path: PathLike, values: Mapping[str, Const] | None = None) -> None:
    if files.extension(path) != ".scm":
        raise ScmError(f"cannot write a model as {path}: use the extension .scm")
    files.write_bytes(path, model_text(program, values or {}).encode())


def model_text(program: Program, values: Mapping[str, Const]) -> str:
    """The text as it was written, as far as it can be, with the params' new values and each `do` since."""
    variables = dict(program.variables)
    for name, value in values.items():
        variables[name] = replace(variables[name], body=Learned(variables[name].type, (value,), name))
    text = _with_values(program, values)
    if text is None:
        return show_program(replace(program, variables=variables))
    later = program.applied[program.applied_in_source :]
    ending = "\n" if text.endswith("\n") else "\n\n"
    return text + "".join(f"{ending * (not at)}do {show_intervention(each)}\n" for at, each in enumerate(later))


def _with_values(program: Program, values: Mapping[str, Const]) -> str | None:
    if program.source is None:
        return None
    edits = {}
    declared_at = [variable.span for variable in program.variables.values()]
    for name, value in values.items():
        variable = program.variables[name]
        span = variable.body.args[0].span if variable.body and variable.body.args else None
        # In a loop, one place in the text stands for several params.
        if span is None or declared_at.count(variable.span) > 1 or variable.type.shape:
            return None
        edits[span.start, span.end] = show(value)
    text = program.source.text
    for (start, end), value_text in sorted(edits.items(), reverse=True):
        text = text[:start] + value_text + text[end:]
    return text
