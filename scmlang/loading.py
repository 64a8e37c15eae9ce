"""Models from files and from text."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from scmlang import arguments
from scmlang.compile.callees import Externs
from scmlang.errors import ScmError, Source
from scmlang.files import PathLike
from scmlang.formats.models import read_model, with_weights
from scmlang.ir.printer import show_name
from scmlang.model import ProbabilisticModel
from scmlang.syntax.checker import read_program


def load(path: PathLike, *, set: Mapping[str, Any] | None = None, externs: Externs | None = None) -> ProbabilisticModel:
    """Read a `.scm` or `.bif` file. `set` changes params and consts, and `externs` gives the caller's modules."""
    return ProbabilisticModel(read_model(path, _overrides(set)), externs=externs)


def loads(text: str, *, set: Mapping[str, Any] | None = None, externs: Externs | None = None) -> ProbabilisticModel:
    """Read a model from its text, as `load` reads a file."""
    if not isinstance(text, str):
        raise ScmError(f"loads takes a model's text, not {type(text).__name__}; for a file, use load")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return ProbabilisticModel(
        with_weights(read_program(Source("<text>", text), _overrides(set)), None), externs=externs
    )


def _overrides(values: Mapping[str, Any] | None) -> list[Source]:
    return [
        Source("set", f"{show_name(name)} = {arguments.value_text(value)}") for name, value in (values or {}).items()
    ]
