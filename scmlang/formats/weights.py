"""Networks' weights, in a safetensors file beside their model.

A network's id is a hash of its weights. So no model can run on another's file, and one file can
hold both an old and a new model's weights while the text is being replaced.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from scmlang import files
from scmlang.errors import ModelError, ScmError
from scmlang.files import PathLike
from scmlang.ir.nodes import Net
from scmlang.ir.printer import show_type
from scmlang.ir.program import Program, StoredNet

_FORMAT = 1


def layout_of(node: Net) -> str:
    if node.kind == "extern":
        return json.dumps({"kind": node.kind, "output": node.type.shape})
    inputs = [show_type(arg.type) if arg.type.labels else list(arg.type.shape) for arg in node.args]
    kind = (
        "positive " * (node.type.kind == "positive") + f"{node.activation} " * (node.activation != "silu") + node.kind
    )
    return json.dumps({"kind": kind, "inputs": inputs, "hidden": node.hidden, "output": node.type.shape})


def id_of(net: StoredNet) -> str:
    digest = hashlib.blake2b(net.layout.encode(), digest_size=6)
    for name, array in sorted(net.arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def fitted_nets(program: Program) -> Iterator[Net]:
    for variable in program.variables.values() if program.source else ():
        yield from (node for node in variable.learned if isinstance(node, Net) and node.stored)


def read_nets(path: PathLike) -> dict[str, StoredNet]:
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy") as file:
            about = json.loads((file.metadata() or {}).get("scmlang", "{}"))
            if "format" not in about or about["format"] != _FORMAT:
                cause = "a later release of scmlang" if about else "another program"
                raise ScmError(f"{path} was written by {cause}")
            nets = {id_: StoredNet(layout, {}) for id_, layout in dict(about["layouts"]).items()}
            for key in file.keys():  # noqa: SIM118
                id_, _, name = key.partition("/")
                nets[id_].arrays[name] = file.get_tensor(key)  # type: ignore[index]
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise ScmError(f"cannot read {path}: {files.reason(error)}") from error
    return nets


def read_beside(program: Program, model: PathLike | None) -> dict[str, StoredNet]:
    """The weights of the program's fitted networks. `model` is the file that it was read from."""
    wanted = list(fitted_nets(program))
    if not wanted:
        return {}
    again = "or delete the `id=` and fit again"
    if program.weights_file is None:
        raise ModelError.at(wanted[0].span, "no file holds this network's weights", f"add its `weights` line, {again}")
    name, span = program.weights_file
    if model is None:
        raise ModelError.at(span, "a model with a `weights` line must be read from its file", "use `scmlang.load`")
    folder = Path(os.path.realpath(model)).parent
    path = Path(os.path.realpath(folder / name))
    if not path.is_relative_to(folder):
        raise ModelError.at(span, "the weights must lie in the model's own folder")
    if not path.is_file():
        raise ModelError.at(span, f"there is no file {path}", "keep it beside the model")
    nets = read_nets(path)
    for node in wanted:
        net = nets.get(node.stored or "")
        if net is None or id_of(net) != node.stored:
            message = f"{name} does not hold this network's weights: it is damaged, or belongs to another model"
            raise ModelError.at(node.span, message, f"put the right file back, {again}")
        if net.layout != layout_of(node):
            message = "this network's inputs, layers or output are not those that it was fitted with"
            raise ModelError.at(node.span, message, f"undo the change, {again}")
    return {node.stored: nets[node.stored] for node in wanted if node.stored}


def path_beside(model: PathLike) -> Path:
    path = Path(os.path.realpath(model))
    return path.with_name(Path(path.stem if files.is_gzip(path) else path.name).stem + ".safetensors")


def write_nets(path: Path, nets: Mapping[str, StoredNet]) -> None:
    from safetensors.numpy import save

    arrays = {f"{id_}/{name}": array for id_, net in nets.items() for name, array in net.arrays.items()}
    about = {"format": _FORMAT, "layouts": {id_: net.layout for id_, net in nets.items()}}
    # One entry, as safetensors writes several in an order that changes from run to run.
    files.write_bytes(path, save(arrays, {"scmlang": json.dumps(about, sort_keys=True)}))


def write_pair(model: PathLike, text: str, nets: Mapping[str, StoredNet]) -> None:
    """Whenever this is cut short, the model file on disk still finds its weights."""
    path, old = path_beside(model), dict[str, StoredNet]()
    if path.exists():
        try:
            old = read_nets(path)
        except ScmError as error:
            raise ScmError(
                f"the weights would replace another file: {error}. Move it, or choose another name"
            ) from None
    write_nets(path, old | dict(nets))
    try:
        files.write_bytes(model, text.encode())
    except ScmError:
        with suppress(OSError, ScmError):
            write_nets(path, old) if old else path.unlink()
        raise
    if old.keys() - nets.keys():
        write_nets(path, nets)
