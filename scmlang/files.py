"""Reading model text, and writing files that appear whole or not at all."""

from __future__ import annotations

import gzip
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from scmlang import limits
from scmlang.errors import ScmError, Source

PathLike = str | os.PathLike[str]


def extension(path: PathLike) -> str:
    """The extension that names a file's format: lower case, and without a final `.gz`."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def is_gzip(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".gz"


def _read(path: PathLike, mode: str, encoding: str | None) -> Any:
    opener: Any = gzip.open if is_gzip(path) else open
    try:
        with opener(path, mode, encoding=encoding) as file:
            content = file.read(limits.FILE_BYTES + 1)
    except UnicodeDecodeError:
        raise ScmError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise ScmError(f"cannot read {path}: {reason(error)}") from error
    if len(content) > limits.FILE_BYTES:
        raise ScmError(f"{path} is over the limit of {limits.FILE_BYTES >> 20} MB for a model file")
    return content


def read_source(path: PathLike) -> Source:
    return Source(str(path), _read(path, "rt", "utf-8-sig"))


def read_bytes(path: PathLike) -> bytes:
    return _read(path, "rb", None)


def reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block ends without an error."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".scmlang-{os.urandom(6).hex()}.part")
    try:
        if target.exists() and not target.is_file():
            # A pipe or a device must be written to, not replaced.
            with open(target, "wb") as file:
                yield file
            return
        try:
            with open(draft, "xb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                yield file
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ScmError(f"cannot write {path}: {reason(error)}") from error


@contextmanager
def replacing_folder(path: PathLike, own: str) -> Iterator[Path]:
    """The same for a folder, which may hold only files whose names fit the pattern `own`."""
    target = Path(os.path.realpath(path))
    draft, old = (target.with_name(f".scmlang-{os.urandom(6).hex()}.part") for _ in range(2))

    def require_own() -> None:
        if target.exists() and not (
            target.is_dir() and all(each.is_file() and each.match(own) for each in target.iterdir())
        ):
            raise ScmError(f"{path} must be a new folder, or one that holds only {own}")

    try:
        require_own()
        draft.mkdir()
        yield draft
        require_own()
        if target.exists():
            target.rename(old)
        draft.rename(target)
        shutil.rmtree(old, ignore_errors=True)
    except OSError as error:
        raise ScmError(f"cannot write {path}: {reason(error)}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_bytes(path: PathLike, content: bytes) -> None:
    with replacing(path) as file:
        file.write(gzip.compress(content, mtime=0) if is_gzip(path) else content)
