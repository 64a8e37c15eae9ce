"""Each distribution once: its density or mass, its tails and its quantile."""

from scmlang.families import closed_form, composite, counts, finite, flow, shaped
from scmlang.families.family import Family
from scmlang.ir.signatures import SIGNATURES

_CLASSES = {
    name: member
    for each in (closed_form, composite, counts, finite, flow, shaped)
    for name, member in vars(each).items()
}
FAMILIES: dict[str, type[Family]] = {name: _CLASSES[name] for name in SIGNATURES}
"""Each class has its signature's name, and takes its arguments by their names there."""
