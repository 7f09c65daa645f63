"""Writes that a kill or a full disk cannot leave half done, errors that name their file, and digests of files."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from xxhash import xxh3_128


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Adds `path` to a system error that names no file, as those from writing to an open file do not."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = str(path)
        raise


def append(path: Path, text: str) -> None:
    """A failure can leave the start of `text` at the end of the file."""
    with naming(path), open(path, "ab") as file:
        file.write(text.encode())


def replace_file(path: Path, pieces: Iterable[str | bytes]) -> None:
    """The old content stays until all of the new is on disk. Whatever either name links to stays as it is."""
    draft = path.with_name(f"{path.name}.part")
    draft.unlink(missing_ok=True)
    try:
        with naming(path), open(draft, "xb") as file:
            file.writelines(piece.encode() if isinstance(piece, str) else piece for piece in pieces)
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def file_digest(path: Path) -> str:
    """Of every byte. The hash is a fast one: it guards against accidents, and not against forgery."""
    digest = xxh3_128()
    with naming(path), open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def sync(path: Path) -> None:
    """Puts a file's content, or a folder's names, on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with naming(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
