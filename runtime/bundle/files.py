"""Atomic writes: a file or a folder appears whole or not at all, and a killed writer's leftovers get removed."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

PARTIAL = ".foretree-partial-"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which only its owner can read. It replaces `path` if the block ends well."""
    with work_folder(path.parent) as folder:
        (partial := folder / "new").touch(0o600)
        yield partial
        flush(partial)
        partial.replace(path)


@contextmanager
def work_folder(parent: Path) -> Iterator[Path]:
    """A temporary folder, locked while it is in use. One with no lock was left by a killed process."""
    for folder in parent.glob(PARTIAL + "*"):
        with suppress(OSError), locked(folder):
            shutil.rmtree(folder)
    while True:
        folder = parent / (PARTIAL + secrets.token_hex(8))
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            folder.mkdir()
            with suppress(OSError):  # some file systems have no locks
                stack.enter_context(locked(folder, wait=True))
            if folder.exists():  # or another writer swept it before it was locked
                yield folder
                return


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    with _opened(folder) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def flush(path: Path) -> None:
    """Or a power cut could leave a new name over bytes that were never written."""
    with _opened(path) as descriptor:
        os.fsync(descriptor)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
