"""A table's cells as a variable's values: float64, with a label's code for a label and NaN for the unknown."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scmlang.errors import ScmError, did_you_mean, listing
from scmlang.ir.printer import show_label
from scmlang.ir.types import Type

Array = np.ndarray[Any, Any]

_MISSING = ("", "na", "n/a", "#n/a", "nan", "<na>")
_TRUTHS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_GROUPED = r"^[-+]?[1-9]\d{{0,2}}(\{group}\d{{3}})+(\{point}\d*)?$"
_EITHER = r"^[-+]?[1-9]\d{{0,2}}\{mark}\d{{3}}$"


class BadCell(ScmError):
    def __init__(self, position: int, message: str) -> None:
        super().__init__(message)
        self.position = position


def _first(mask: pa.Array) -> int:
    return pc.index(mask, True).as_py()


def _is_text(column: pa.Array) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def is_plain(kind: pa.DataType) -> bool:
    """Whether it is text, numbers or truths."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    tests = ("string", "large_string", "integer", "floating", "decimal", "boolean", "null")
    return any(getattr(pa.types, f"is_{test}")(kind) for test in tests)


class Cells:
    """Decodes the columns of one table, which has one decimal mark throughout."""

    def __init__(self, separator: str = ",") -> None:
        self.separator = separator
        self.marks: set[str] = set()
        """The decimal marks that cells have proved."""
        self.met_commas = False

    def look_over(self, columns: Iterable[pa.Array]) -> None:
        """Learn the decimal mark from columns of numbers."""
        texts = [column for column in columns if _is_text(column)]
        if "," not in self.marks and not any(
            b"," in memoryview(column.buffers()[2] or b"").tobytes() for column in texts
        ):
            return
        for column in map(pc.utf8_trim_whitespace, texts):
            for mark in {".", ","} - self.marks:
                last = pc.match_substring_regex(column, rf"^[^{mark}]*\{mark}\d+([eE][-+]?\d+)?$")
                if pc.any(pc.and_not(last, pc.match_substring_regex(column, _EITHER.format(mark=mark)))).as_py():
                    self.marks.add(mark)

    def decode(self, column: pa.Array, type_: Type) -> Array:
        if not is_plain(column.type) and not (type_.labels and pa.types.is_temporal(column.type)):
            raise BadCell(0, f"expected {'labels' if type_.labels else 'numbers'}, but the column holds {column.type}")
        if type_.kind == "label" or pa.types.is_dictionary(column.type) or (type_.levels and _is_text(column)):
            return self._by_distinct(column, type_)
        if _is_text(column):
            return self._numbers(column)
        return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)

    def _by_distinct(self, column: pa.Array, type_: Type) -> Array:
        if pa.types.is_null(column.type):
            return np.full(len(column), np.nan)
        coded = column if pa.types.is_dictionary(column.type) else column.dictionary_encode()
        count = len(coded.dictionary)
        codes = (coded.indices.cast(pa.int32()).fill_null(count) if coded.null_count else coded.indices).to_numpy()
        used = np.sort(pc.unique(coded.indices).drop_null().to_numpy())
        cells, values = coded.dictionary.take(used), np.full(len(coded.dictionary) + 1, np.nan)
        try:
            if type_.kind == "label":
                read, cells = (
                    _label_reader(type_),
                    cells.cast(pa.string()) if pa.types.is_float32(cells.type) else cells,
                )
                values[used] = [read(at, cell) for at, cell in enumerate(cells.to_pylist())]
            else:
                values[used] = self._numbers(cells) if _is_text(cells) else self.decode(cells, type_)
        except BadCell as error:
            raise BadCell(int(np.argmax(codes == used[error.position])), str(error)) from None
        return values.take(codes)

    def _numbers(self, column: pa.Array) -> Array:
        if "," not in self.marks:
            try:
                return pc.if_else(pc.equal(column, ""), None, column).cast(pa.float64()).to_numpy(zero_copy_only=False)
            except pa.ArrowInvalid:
                pass
        text = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(column)), "\N{MINUS SIGN}", "-")
        text = pc.if_else(pc.is_in(text, pa.array(_MISSING, text.type)), None, text)
        truths = pc.index_in(text, pa.array(list(_TRUTHS), text.type))
        text = pc.coalesce(pa.array([str(int(each)) for each in _TRUTHS.values()], text.type).take(truths), text)
        text = self._with_points(text, column)
        if (bad := _first(pc.invert(pc.match_substring_regex(text, _NUMBER)))) >= 0:
            raise BadCell(bad, f"`{str(column[bad].as_py())[:60]}` is not a number")
        return text.cast(pa.float64()).to_numpy(zero_copy_only=False)

    def _with_points(self, text: pa.Array, written: pa.Array) -> pa.Array:
        spaced = pc.match_substring_regex(text, r"^[-+]?\d{1,3}([ '\x{a0}\x{202f}’]\d{3})+([.,]\d*)?$")
        text = pc.if_else(spaced, pc.replace_substring_regex(text, r"[ '\x{a0}\x{202f}’]", ""), text)
        point = (
            next(iter(self.marks))
            if len(self.marks) == 1
            else ","
            if self.separator == ";" and not self.marks
            else None
        )
        doubtful = _first(pc.match_substring_regex(text, r"^[-+]?\d[\d.]*,\d"))
        if doubtful >= 0 and point is None:
            cause = (
                "the table has both decimal points and decimal commas"
                if self.marks
                else "its comma may be decimal or may mark thousands"
            )
            raise BadCell(
                doubtful, f"`{written[doubtful].as_py()}` is ambiguous, as {cause}; write it with a point, and no comma"
            )
        if point is None or (doubtful < 0 and not self.marks):
            return text
        self.met_commas = True
        group = "," if point == "." else "."
        grouped = pc.match_substring_regex(text, _GROUPED.format(group=group, point=point))
        return pc.replace_substring(pc.if_else(grouped, pc.replace_substring(text, group, ""), text), point, ".")


def checked(values: Array, type_: Type) -> Array:
    with np.errstate(all="ignore"):
        bad = np.isinf(values) | (values < 0 if type_.kind == "positive" or type_.levels else False)
        if type_.discrete:
            bad |= (values > np.floor(values)) | (values >= (type_.levels or np.inf))
    if bad.any():
        at = int(bad.argmax())
        raise BadCell(at, f"the value must be {type_.meaning}, but it is {values[at]:.12g}")
    return values


def _label_reader(type_: Type) -> Callable[[int, Any], float]:
    exact = {label: float(code) for code, label in enumerate(type_.labels)}
    loose: dict[object, set[float]] = {}
    for label, code in exact.items():
        loose.setdefault(_loosely(label), set()).add(code)

    def read(position: int, cell: Any) -> float:
        text = "" if cell is None else str(cell)
        for spelling in (text, text.strip(), text.strip().removeprefix("'")):
            if spelling in exact:
                return exact[spelling]
        if text.strip().lower() in _MISSING:
            return math.nan
        if len(fitting := loose.get(_loosely(text), set())) == 1:
            return next(iter(fitting))
        if not type_.labels:
            raise BadCell(position, "the model does not list this variable's labels")
        hint = did_you_mean(text, type_.labels)
        choices = listing(map(show_label, type_.labels))
        raise BadCell(position, f"`{text[:60]}` is not one of the labels {choices}" + f"; {hint}" * bool(hint))

    return read


def found_labels(cells: Sequence[Any], *, ordered: bool) -> tuple[str, ...]:
    """The labels of a column with these distinct cells: sorted, numbers first, unless they come in order."""
    spellings: dict[object, list[str]] = {}
    for cell in cells:
        text = "" if cell is None else " ".join(str(cell).split())
        if any(unicodedata.category(char) == "Cc" for char in text):
            raise ScmError(f"{text[:60]!r} has a control character, so it cannot be a label")
        if text.lower() not in _MISSING:
            whole = isinstance(number := _loosely(text), float) and re.fullmatch(r"-?[1-9]?\d*[.,]0+", text)
            spellings.setdefault(number, []).append(f"{number:.0f}" if whole else text)
    for first, *others in spellings.values():
        if other := next((each for each in others if each != first), None):
            raise ScmError(f"`{first}` and `{other}` may be one label or two; spell them alike, or list the labels")
    keys = list(spellings) if ordered else sorted(spellings, key=lambda key: (isinstance(key, str), key))
    return tuple(spellings[key][0] for key in keys)


def is_number(text: str) -> bool:
    return bool(re.match(_NUMBER, text.strip().replace(",", ".", 1)))


def is_quantity(text: str) -> bool:
    return is_number(text) or text.strip().lower() in ("true", "false")


def _loosely(text: str) -> object:
    """Alike for `TRUE`, `1` and `1.0`, and for a word in any letter case or Unicode form, or with a full stop."""
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    if re.match(_NUMBER, number := re.sub(r",(0{1,2})$", r".\1", text)):
        return float(number)
    return {"true": 1.0, "false": 0.0}.get(text, text.removesuffix(".") or text)
